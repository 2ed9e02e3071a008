#include "cli/spelling.h"

#include "base/buffer.h"
#include "base/memory.h"

#include <string.h>

enum { MAX_WORD_BYTES = 96 };

/* Insertions, deletions, replacements and swaps of neighbours. */
static size_t edit_distance(const char *a, size_t a_size, const char *b, size_t b_size) {
    size_t cost[MAX_WORD_BYTES + 1][MAX_WORD_BYTES + 1] = {{0}};
    for (size_t i = 0; i <= a_size; i++)
        for (size_t j = 0; j <= b_size; j++) {
            size_t best = i + j;
            if (i > 0 && j > 0) {
                best = MIN(cost[i - 1][j], cost[i][j - 1]) + 1;
                best = MIN(best, cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                best = MIN(best, cost[i - 2][j - 2] + 1);
            cost[i][j] = best;
        }
    return cost[a_size][b_size];
}

void spelling_consider(spelling *guess, const char *candidate) {
    size_t typed_size = strlen(guess->typed), size = strlen(candidate);
    if (typed_size < 2 || typed_size > MAX_WORD_BYTES || size > MAX_WORD_BYTES)
        return;
    if (typed_size == 2 && guess->typed[0] != candidate[0]) /* ls is no slip for ps */
        return;
    size_t distance = edit_distance(guess->typed, typed_size, candidate, size);
    bool close = distance <= (typed_size + size) / 6 + (typed_size == 2) ||
                 string_starts_with(candidate, guess->typed);
    if (close && (!guess->nearest || distance < guess->distance)) {
        guess->nearest = candidate;
        guess->distance = distance;
    }
}
