/* Answers a prompt with a draft head at a fixed depth, and shows what the head made of each draft.
 *
 *     draft_head_driver MODEL [NAME=VALUE]... < ids
 *
 * Ids are int32. Settings: draft=PATH  device=NAME  depth=N  tokens=N  temperature=X  chunk=N
 * quantize=FORMAT  mates=N, other answers in the same steps  again=1, answer twice and show the
 * second, which finds the prompt in the cache.
 *
 * Each line is JSON: ["draft", token, [[id, log-probability]...]] for a draft; ["step", drafted,
 * accepted] for a step of the model's, which checks the drafts before it and means nothing beside
 * mates; and at the end ["answer", tokens, drafted, accepted]. */
#include "api/model.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "settings.h"

#include <stdio.h>

enum { MAX_IDS = 4096, MAX_MATES = 8, SEED = 7 };

static step_runner real;
static bool is_shown, is_own[1024]; /* [output] of the head's latest step */

static void ask_for_top(step *batch) {
    for (int32_t i = 0; batch->part == PART_DRAFT && i < batch->logits_count; i++) {
        step_output *output = &batch->outputs[i];
        is_own[i] = is_shown && output->sampling && output->sampling->seed == SEED;
        output->top_count = is_own[i] ? INGLE_MAX_TOP_LOGPROBS : 0;
    }
}

static void submit(void *self, step *batch) {
    if (!real.sample)
        ask_for_top(batch);
    real.submit(self, batch);
}

static void sample(void *self, step *batch) {
    ask_for_top(batch);
    real.sample(self, batch);
}

static bool wait_and_show(void *self, step *batch, ingle_error *error) {
    bool ok = real.wait(self, batch, error);
    for (int32_t i = 0; ok && batch->part == PART_DRAFT && i < batch->logits_count; i++) {
        const step_output *output = &batch->outputs[i];
        if (!is_own[i])
            continue;
        printf("[\"draft\", %d, [", output->token);
        for (int32_t rank = 0; rank < output->top_count; rank++)
            printf("%s[%d, %.7g]", rank ? ", " : "", output->top[rank].token,
                   (double)output->top[rank].value);
        puts("]]");
    }
    return ok;
}

static void on_step(__attribute__((unused)) void *user, const ingle_step_report *report) {
    if (is_shown)
        printf("[\"step\", %d, %d]\n", report->drafted_tokens, report->accepted_tokens);
}

static void spy(engine *core) {
    pthread_mutex_lock(&core->lock);
    real = core->options.runner;
    core->options.runner.submit = submit;
    core->options.runner.sample = real.sample ? sample : NULL;
    core->options.runner.wait = wait_and_show;
    core->options.fixed_depth = number_setting("depth=", "3");
    pthread_mutex_unlock(&core->lock);
}

/* A mate has the end of the prompt, and a seed of its own. */
static bool answer(ingle_model *model, int32_t *ids, size_t count, buffer *line,
                   ingle_error *error) {
    ingle_request *requests[MAX_MATES + 1] = {0};
    int32_t mates = MIN(number_setting("mates=", "0"), MAX_MATES);
    bool ok = true;
    for (int32_t i = mates; ok && i >= 0; i--) {
        ingle_request_options options;
        ingle_request_defaults(model, &options);
        options.max_tokens = number_setting("tokens=", "24");
        options.ignore_eos = true;
        options.sampling.temperature = strtof(text_setting("temperature=", "0"), NULL);
        options.sampling.top_k = 0;
        options.sampling.top_p = 1;
        options.sampling.has_seed = true;
        options.sampling.seed = SEED + i;
        size_t skipped = MIN((size_t)i, count - 1);
        ingle_prompt prompt = {.tokens = ids + skipped, .count = count - skipped};
        ok = (requests[i] = ingle_submit(model, &prompt, &options, error)) != NULL;
    }
    buffer_truncate(line, 0);
    for (ingle_event event; ok && ingle_request_next(requests[0], -1, &event);) {
        if (event.kind == INGLE_EVENT_TOKEN)
            buffer_add_format(line, "%s%d", line->size ? ", " : "", event.token);
        if (event.kind == INGLE_EVENT_FINISH)
            buffer_add_format(line, "], %d, %d", event.usage.drafted_tokens,
                              event.usage.accepted_tokens);
        ok = !event.error || error_pass(event.error, error);
    }
    for (int32_t i = 0; i <= mates; i++)
        ingle_request_free(requests[i]);
    return ok;
}

int main(int count, char **words) {
    if (count < 2) {
        fputs("usage: draft_head_driver MODEL [NAME=VALUE]... < ids\n", stderr);
        return 2;
    }
    arguments = words + 2;
    static int32_t ids[MAX_IDS];
    size_t id_count = fread(ids, sizeof *ids, MAX_IDS, stdin);
    ingle_model_options options = {.device = text_setting("device=", "reference"),
                                   .threads = 1,
                                   .max_model_len = 512,
                                   .max_num_seqs = MAX_MATES + 1,
                                   .max_num_batched_tokens = number_setting("chunk=", "128"),
                                   .on_step = on_step,
                                   .draft_model = text_setting("draft=", NULL),
                                   .small_cache = true,
                                   .quantize = text_setting("quantize=", NULL)};
    ingle_error error;
    ingle_model *model = ingle_model_load(words[1], &options, &error);
    buffer line = {0};
    if (model)
        spy(model->core);
    bool ok = model && id_count > 0;
    if (ok && number_setting("again=", "0"))
        ok = answer(model, ids, id_count, &line, &error);
    is_shown = true;
    ok = ok && answer(model, ids, id_count, &line, &error);
    ingle_model_free(model);
    if (ok)
        printf("[\"answer\", [%s]\n", buffer_string(&line));
    else
        fprintf(stderr, "%s\n", id_count ? error.message : "there are no ids");
    buffer_free(&line);
    return !ok;
}
