#include "speech/decoding.h"

#include "backend/cpu/kernels.h"
#include "base/hash.h"
#include "base/memory.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* Some consecutive tokens' logits. */
typedef struct stretch {
    int32_t first, end;
    float top;
    double log_mass; /* of the sum of their exponentials */
} stretch;

static stretch measure(const float *logits, int32_t first, int32_t end) {
    const cpu_kernels *kernels = cpu_kernels_available(0);
    stretch part = {first, end, -INFINITY, -INFINITY};
    if (first < end)
        part.top = kernels->highest(logits + first, end - first, &(bool){false});
    if (part.top > -FLT_MAX)
        part.log_mass =
            part.top + log(kernels->mass(logits + first, end - first, -FLT_MAX, part.top, 1));
    return part;
}

/* ---- The prompt ------------------------------------------------------------------------------ */

/* The start token's logits tell the language, and whether there is speech, so a step ends there. */
void decoding_begin(decoding *self) {
    const speech_rules *rules = self->rules;
    bool is_known = self->language != LANGUAGE_UNKNOWN;
    int32_t *next = self->tokens;
    if (is_known && self->earlier_count) {
        *next++ = rules->previous;
        memcpy(next, self->earlier, (size_t)self->earlier_count * sizeof *next);
        next += self->earlier_count;
    }
    *next++ = rules->start;
    self->until = (int32_t)(next - self->tokens);
    if (is_known && rules->is_multilingual) {
        *next++ = rules->language_tokens[self->language];
        *next++ = self->translates ? rules->translate : rules->transcribe;
    }
    if (is_known && !self->has_timestamps)
        *next++ = rules->no_timestamps;
    self->count = self->prompt_count = (int32_t)(next - self->tokens);
    self->fed = 0;
    self->is_done = false;
    self->logprob_sum = 0;
    self->no_speech_probability = -1;
}

static void detect_language(decoding *self, const float *logits) {
    const int32_t *tokens = self->rules->language_tokens;
    for (int32_t i = 0; i < LANGUAGE_COUNT; i++)
        if (tokens[i] >= 0 && (self->language == LANGUAGE_UNKNOWN ||
                               logits[tokens[i]] > logits[tokens[self->language]]))
            self->language = i;
    decoding_begin(self);
}

/* ---- The next token -------------------------------------------------------------------------- */

static void suppress(float *logits, const token_list *tokens) {
    for (size_t i = 0; i < tokens->count; i++)
        logits[tokens->ids[i]] = -INFINITY;
}

/* A window opens with a time. After that, times come in pairs, but for the last, and never fall. */
static void narrow_for_timestamps(const decoding *self, stretch *words, stretch *times) {
    const speech_rules *rules = self->rules;
    const int32_t *made = self->tokens + self->prompt_count, zero = times->first;
    int32_t count = self->count - self->prompt_count, latest = count - 1;
    while (latest >= 0 && made[latest] < zero)
        latest--;
    bool ends_in_time = count && latest == count - 1;
    bool is_closing = ends_in_time && count >= 2 && made[count - 2] < zero;
    words->end = count ? rules->no_timestamps : 0;
    words->first = is_closing ? rules->end : 0;
    if (latest >= 0)
        times->first = made[latest] + !is_closing;
    if (ends_in_time && !is_closing)
        times->end = 0;
    if (!count)
        times->end = MIN(times->end, zero + rules->latest_start + 1);
}

static int32_t draw(decoding *self, const float *logits, const stretch parts[2], float top) {
    int32_t best = -1;
    double best_score = -INFINITY;
    for (const stretch *part = parts; part < parts + 2; part++)
        for (int32_t token = part->first; token < part->end; token++) {
            double score = ((double)logits[token] - top) / self->temperature;
            if (score < -40) /* no noise is that large */
                continue;
            score -= log(-log(((double)(random_next(&self->random) >> 12) + 0.5) * 0x1p-52));
            if (score > best_score) {
                best_score = score;
                best = token;
            }
        }
    return best;
}

static int32_t choose(decoding *self, float *logits) {
    const speech_rules *rules = self->rules;
    suppress(logits, &rules->suppressed);
    if (self->count == self->prompt_count)
        suppress(logits, &rules->suppressed_first);
    int32_t zero = speech_first_timestamp(rules);
    stretch words = {0, zero}, times = {zero, rules->vocab};
    if (self->has_timestamps)
        narrow_for_timestamps(self, &words, &times);
    words = measure(logits, words.first, words.end);
    times = measure(logits, times.first, times.end);
    if (self->has_timestamps && times.log_mass > words.top) /* a time is likelier than any word */
        words = measure(logits, 0, 0);
    stretch best = words.top >= times.top ? words : times;
    if (!(best.top > -FLT_MAX))
        return rules->end;
    int32_t token = self->temperature > 0
                        ? draw(self, logits, (stretch[]){words, times}, best.top)
                        : cpu_kernels_available(0)->find(logits, best.first, best.end, best.top);
    self->logprob_sum += logits[token] - best.top -
                         log(exp(words.log_mass - best.top) + exp(times.log_mass - best.top));
    return token;
}

bool decoding_take(decoding *self, float *logits, ingle_error *error) {
    const speech_rules *rules = self->rules;
    bool is_finite;
    cpu_kernels_available(0)->highest(logits, rules->vocab, &is_finite);
    if (!is_finite)
        return error_set(
            error, INGLE_ERROR_FORMAT,
            "the model gave logits that are not finite, so its weights may be damaged");
    if (self->language == LANGUAGE_UNKNOWN) {
        detect_language(self, logits);
        if (self->earlier_count) /* the start token has moved */
            return true;
    }
    if (self->no_speech_probability < 0)
        self->no_speech_probability = (float)exp(logits[rules->no_timestamps - 1] -
                                                 measure(logits, 0, rules->vocab).log_mass);
    self->fed = self->until;
    if (self->fed == self->count) {
        int32_t token = choose(self, logits);
        if (token != rules->end)
            self->tokens[self->count++] = token;
        self->is_done = token == rules->end || self->count == rules->context;
    }
    self->until = self->count;
    return true;
}
