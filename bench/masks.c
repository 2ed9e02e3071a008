/* Times the preparing of schemas and the making of token masks.
 *
 *     python tests/schemas.py | build/bench/masks MODEL
 *
 * Each line of input is a schema. Only the model's tokenizer is read, and in place of the model,
 * each token is drawn evenly from those that are allowed. */
#include "api/model.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"
#include "chat/reply_grammar.h"
#include "grammar/mask.h"

#include <stdio.h>

enum { MAX_TOKENS = 500 }; /* of one answer */

typedef struct timings {
    double *seconds;
    size_t count, capacity;
} timings;

static void record(timings *all, double start) {
    double seconds = system_seconds() - start;
    if (MEM_GROW(all->seconds, all->capacity, all->count + 1))
        all->seconds[all->count++] = seconds;
}

static int compare_seconds(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void report(const char *name, timings *all) {
    double total = 0;
    if (!all->count)
        return;
    qsort(all->seconds, all->count, sizeof *all->seconds, compare_seconds);
    for (size_t i = 0; i < all->count; i++)
        total += all->seconds[i];
    printf("%-10s %6zu times, in microseconds: mean %.1f, median %.1f, 99%% %.1f, longest %.1f\n",
           name, all->count, 1e6 * total / (double)all->count, 1e6 * all->seconds[all->count / 2],
           1e6 * all->seconds[all->count * 99 / 100], 1e6 * all->seconds[all->count - 1]);
    free(all->seconds);
}

static int32_t draw(const uint32_t *mask, size_t words, uint64_t *seed) {
    int32_t count = 0;
    for (size_t i = 0; i < words; i++)
        count += __builtin_popcount(mask[i]);
    int32_t rank = random_below(seed, count);
    for (size_t i = 0; i < words; i++)
        for (uint32_t bits = mask[i]; bits; bits &= bits - 1)
            if (rank-- == 0)
                return (int32_t)i * 32 + __builtin_ctz(bits);
    return -1;
}

/* A mask's time includes the step to its state, and the test of whether the answer is done. */
static void answer(masker *masks, text_state state, uint32_t *mask, uint64_t *seed, timings *all) {
    for (int32_t count = 0, token = -1; count < MAX_TOKENS; count++) {
        double start = system_seconds();
        if ((count && !masker_step(masks, &state, token)) || masker_is_done(masks, &state))
            return;
        masker_tidy(masks, &state, MASKER_SPARE_TERMS);
        masker_fill(masks, &state, mask);
        record(all, start);
        token = draw(mask, masks->tokens->words, seed);
    }
}

static bool run(const ingle_model *model, uint32_t *mask, ingle_error *error) {
    timings preparing = {0}, masking = {0};
    uint64_t seed = 1;
    char *line = NULL;
    bool ok = true;
    for (size_t capacity = 0; ok && getline(&line, &capacity, stdin) > 0;) {
        grammar rules = {0};
        masker masks = {0};
        reply_grammar roots;
        double start = system_seconds();
        ok = reply_grammar_build(
            &rules, &(reply_grammar_model){model->rules.vocabulary, &model->rules.end_tokens},
            &(ingle_prompt){0}, &(ingle_request_options){.json_schema = line}, &roots, error);
        record(&preparing, start);
        if (ok && masker_start(&masks, model->rules.arranged, &rules))
            answer(&masks, masker_enter(&masks, roots.start), mask, &seed, &masking);
        masker_free(&masks);
        grammar_free(&rules);
    }
    report("preparing", &preparing);
    report("masks", &masking);
    free(line);
    return ok;
}

int main(int argc, char **argv) {
    ingle_error error = {.message = "usage: masks MODEL < SCHEMAS"};
    ingle_model *model =
        argc == 2 ? ingle_model_load(argv[1], &(ingle_model_options){.text_only = true}, &error)
                  : NULL;
    uint32_t *mask = NULL;
    if (model) {
        request_rules *rules = &model->rules;
        double start = system_seconds();
        rules->arranged =
            lexicon_new(rules->vocabulary, &rules->end_tokens, model->info.vocab_size);
        printf("%d tokens, arranged in %.1f ms\n", model->info.vocab_size,
               1e3 * (system_seconds() - start));
        if (!rules->arranged || !(mask = mem_array(rules->arranged->words, sizeof *mask)))
            (void)error_memory(&error);
    }
    bool ok = mask && run(model, mask, &error);
    if (!ok)
        fprintf(stderr, "masks: %s\n", error.message);
    free(mask);
    ingle_model_free(model);
    return !ok;
}
