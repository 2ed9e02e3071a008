#include "engine/ngram.h"

#include "base/memory.h"

/* A search measures no match beyond this, though one that is followed grows without limit. */
enum { LONG_MATCH = 32 };

static const struct {
    int32_t least_length;
    double prior;
} classes[NGRAM_CLASSES] = {{1, 0.15}, {2, 0.3}, {3, 0.45},  {4, 0.55},
                            {6, 0.65}, {9, 0.8}, {16, 0.88}, {LONG_MATCH, 0.95}};

static int32_t class_of(int32_t length) {
    int32_t at = NGRAM_CLASSES - 1;
    while (classes[at].least_length > length)
        at--;
    return at;
}

static void search(ngram_drafter *self, const int32_t *tokens, int32_t count) {
    int32_t last = tokens[count - 1], best = 0, source = 0;
    for (int32_t end = count - 1; end > 0; end--) {
        if (tokens[end - 1] != last)
            continue;
        int32_t length = 1, most = MIN(end, LONG_MATCH);
        while (length < most && tokens[end - 1 - length] == tokens[count - 1 - length])
            length++;
        if (length > best) {
            best = length;
            source = end;
        }
        if (best == LONG_MATCH)
            break;
    }
    self->source = source;
    self->length = best;
}

/* The longest match is still the longest after a token that it foretold. */
void ngram_follow(ngram_drafter *self, const int32_t *tokens, int32_t count) {
    for (; self->source && self->seen < count; self->seen++) {
        bool hit = tokens[self->source] == tokens[self->seen];
        forecast_score(&self->odds[class_of(self->length++)], hit);
        self->source = hit ? self->source + 1 : 0;
    }
    self->seen = count;
    if (!self->source)
        search(self, tokens, count);
}

double ngram_chance(const ngram_drafter *self, int32_t ahead) {
    if (!self->source)
        return 0;
    int32_t at = class_of(self->length + ahead);
    return forecast_chance(self->odds[at], classes[at].prior);
}
