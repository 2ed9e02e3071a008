/* Sampling by its definition: sort the vocabulary, and cut the list with each filter in turn. */
#include "backend/reference/reference.h"

#include "backend/sampling.h"
#include "base/memory.h"

static int compare_ranks(const void *left, const void *right) {
    const ingle_token_value *a = left, *b = right;
    return a->value > b->value ? -1 : a->value < b->value ? 1 : a->token - b->token;
}

static void rank(const float *logits, int32_t count, ingle_token_value *ranked) {
    for (int32_t token = 0; token < count; token++)
        ranked[token] = (ingle_token_value){token, logits[token]};
    qsort(ranked, (size_t)count, sizeof *ranked, compare_ranks);
}

/* The logarithm of the sum of exponentials; NaN if any logit is not finite. */
static double log_total(const float *logits, int32_t count) {
    double highest = -INFINITY, total = 0;
    for (int32_t token = 0; token < count; token++) {
        if (!isfinite(logits[token]))
            return NAN;
        highest = MAX(highest, logits[token]);
    }
    for (int32_t token = 0; token < count; token++)
        total += exp(logits[token] - highest);
    return highest + log(total);
}

/* The logarithm of how likely the token at a rank is, beside the likeliest. */
static double log_ratio(const ingle_token_value *ranked, int32_t at, float temperature) {
    return ((double)ranked[at].value - ranked[0].value) / temperature;
}

static int32_t keep_ties(const ingle_token_value *ranked, int32_t kept, int32_t count) {
    while (kept < count && ranked[kept].value == ranked[kept - 1].value)
        kept++;
    return kept;
}

static int32_t filter(const ingle_sampling *settings, const ingle_token_value *ranked,
                      int32_t count) {
    if (settings->top_k > 0 && settings->top_k < count)
        count = keep_ties(ranked, settings->top_k, count);
    if (settings->top_p < 1) {
        double total = 0, mass = 1;
        for (int32_t at = 0; at < count; at++)
            total += exp(log_ratio(ranked, at, settings->temperature));
        int32_t kept = 1;
        while (kept < count && mass < settings->top_p * total)
            mass += exp(log_ratio(ranked, kept++, settings->temperature));
        count = keep_ties(ranked, kept, count);
    }
    while (count > 1 && exp(log_ratio(ranked, count - 1, settings->temperature)) < settings->min_p)
        count--;
    return count;
}

static int32_t draw(const step_output *output, const ingle_token_value *ranked, int32_t count) {
    const ingle_sampling *settings = output->sampling;
    int32_t winner = ranked[0].token;
    if (settings->temperature == 0 || !isfinite(ranked[0].value))
        return winner;
    uint64_t key = sampling_noise_key(output);
    double best = -INFINITY;
    for (int32_t at = 0, kept = filter(settings, ranked, count); at < kept; at++) {
        double score = log_ratio(ranked, at, settings->temperature) +
                       sampling_noise(sampling_uniform(key, ranked[at].token));
        if (score > best) {
            best = score;
            winner = ranked[at].token;
        }
    }
    return winner;
}

void reference_sample(step_output *output, const float *logits, int32_t count,
                      reference_room *room) {
    size_t bytes = (size_t)count * sizeof *logits;
    if (output->logits)
        memcpy(output->logits, logits, bytes);
    double total = log_total(logits, count);
    if (isnan(total)) {
        output->token = -1;
        return;
    }
    if (output->top_count)
        rank(logits, count, room->ranked);
    for (int32_t at = 0; at < output->top_count; at++)
        output->top[at] =
            (ingle_token_value){room->ranked[at].token, (float)(room->ranked[at].value - total)};
    if (output->sampling) {
        memcpy(room->adjusted, logits, bytes);
        sampling_adjust(output, room->adjusted, room->counts);
        for (int32_t token = 0; output->mask && token < count; token++)
            if (!(output->mask[token / 32] >> token % 32 & 1))
                room->adjusted[token] = -INFINITY;
        rank(room->adjusted, count, room->ranked);
        output->token = draw(output, room->ranked, count);
    }
    if (output->wants_logprob)
        output->logprob = (float)(logits[output->token] - total);
}
