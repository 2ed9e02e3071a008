/* ingle_evaluate: perplexity, and divergence from a reference. It needs every place's logits, so it
 * drives the back ends itself. */
#include "api/placement.h"
#include "base/memory.h"
#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"
#include "quantize/corpus.h"
#include "quantize/subject.h"

#include <math.h>
#include <string.h>

enum { USUAL_CONTEXT = 2048, STEP_TOKENS = 64, PAGE_SIZE = 16 };
enum { MAX_DROPPED_LOGITS = 256 };

typedef struct runner {
    subject model;
    ingle_model_info info;
    placement place;
    size_t vocab_size;
    float *logits; /* [CHUNK_TOKENS][vocab_size] */
} runner;

typedef struct verdict {
    double surprises[2]; /* the model's and the reference's, in nats */
    double divergence;
    bool agrees;
} verdict;

typedef struct evaluation {
    runner runners[2];
    int runner_count;
    corpus text;
    thread_pool *workers;
    int32_t *pages;
    verdict *verdicts;
    size_t shared_logits, done;
    const int32_t *targets; /* of the present step */
} evaluation;

/* ---- Setting up ------------------------------------------------------------------------------ */

static bool start(runner *self, const ingle_model_options *options, int32_t context,
                  const runner *earlier, ingle_error *error) {
    self->info = self->model.network->info;
    self->vocab_size = (size_t)self->info.vocab_size;
    if (!(self->logits = mem_array(STEP_TOKENS * self->vocab_size, sizeof *self->logits)))
        return error_memory(error);
    self->place = (placement){.options = options,
                              .code = &self->model.network->code,
                              .info = &self->info,
                              .has_files = true,
                              .keeps_limits = true,
                              .beside = earlier ? &earlier->place : NULL,
                              .limits = {STEP_TOKENS, 1, STEP_TOKENS, context, PAGE_SIZE,
                                         DIV_UP(context, PAGE_SIZE), .state_slots = 1}};
    return placement_choose(&self->place, error);
}

static bool choose_context(const evaluation *self, int32_t wanted, int32_t *context,
                           ingle_error *error) {
    int32_t most = INT32_MAX;
    for (int i = 0; i < self->runner_count; i++)
        most = MIN(most, self->runners[i].model.network->info.trained_context);
    *context = wanted ? wanted : MIN(most, USUAL_CONTEXT);
    return (*context >= 2 && *context <= most) ||
           error_set(error, INGLE_ERROR_ARGUMENT, "the context must be from 2 to %d tokens, not %d",
                     most, *context);
}

/* The two tokenizers may cut a text differently, as when a converter has saved one anew. A GGUF
 * file may lack the logits that stand for no token. */
static bool check_same_tokens(evaluation *self, ingle_error *error) {
    const subject *own = &self->runners[0].model,
                  *last = &self->runners[self->runner_count - 1].model;
    int32_t sizes[] = {own->network->info.vocab_size, last->network->info.vocab_size};
    int32_t shared = MIN(sizes[0], sizes[1]);
    const subject *smaller = sizes[0] < sizes[1] ? own : last;
    bool same = sizes[0] == sizes[1] ||
                (smaller->network->source->gguf && abs(sizes[0] - sizes[1]) <= MAX_DROPPED_LOGITS);
    self->shared_logits = (size_t)shared;
    for (size_t i = 0, size, other_size; same && i < self->text.token_count; i++) {
        const char *bytes = ingle_token_bytes(own->text, self->text.tokens[i], &size);
        const char *other = ingle_token_bytes(last->text, self->text.tokens[i], &other_size);
        same =
            self->text.tokens[i] < shared && size == other_size && memcmp(bytes, other, size) == 0;
    }
    return same || error_set(error, INGLE_ERROR_FORMAT,
                             "the reference has another vocabulary; give the checkpoint that the "
                             "model was made from");
}

static bool set_up(evaluation *self, const char *name, const ingle_model_options *loading,
                   const ingle_evaluate_options *options, int32_t *context, ingle_error *error) {
    const char *names[] = {name, options->reference};
    ingle_model_options settings[] = {*loading,
                                      {.device = loading->device,
                                       .threads = loading->threads,
                                       .tokenizer = loading->tokenizer,
                                       .chat_template = loading->chat_template,
                                       .memory_utilization = loading->memory_utilization,
                                       .progress = loading->progress,
                                       .on_notice = loading->on_notice,
                                       .user = loading->user}};
    const int count = self->runner_count = options->reference ? 2 : 1;
    for (int i = 0; i < count; i++)
        if (!subject_open(&self->runners[i].model, names[i], &settings[i], SUBJECT_TEXT, error) ||
            !model_can_predict(self->runners[i].model.network, error))
            return i ? error_prefix(error, "the reference") : false;
    int32_t wanted = options->context ? options->context : loading->max_model_len;
    bool ok = choose_context(self, wanted, context, error) &&
              corpus_read(&self->text, self->runners[self->runner_count - 1].model.text,
                          options->corpus, (size_t)*context, error) &&
              check_same_tokens(self, error);
    int32_t longest = (int32_t)MIN((size_t)*context, self->text.token_count);
    for (int i = 0; ok && i < count; i++)
        ok = start(&self->runners[i], &settings[i], longest, i ? self->runners : NULL, error);
    if (!ok || !(self->workers = thread_pool_new(loading->threads, error)))
        return false;
    self->verdicts = mem_array(self->text.token_count, sizeof *self->verdicts);
    self->pages = mem_array((size_t)DIV_UP(*context, PAGE_SIZE), sizeof *self->pages);
    for (int32_t i = 0; self->pages && i < DIV_UP(*context, PAGE_SIZE); i++)
        self->pages[i] = i;
    return (self->verdicts && self->pages) || error_memory(error);
}

/* ---- Measuring ------------------------------------------------------------------------------- */

/* Turns logits into log-probabilities, and returns the likeliest token. */
static size_t normalize(float *logits, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        best = logits[i] > logits[best] ? i : best;
    float top = logits[best];
    double mass = 0;
    for (size_t i = 0; i < count; i++)
        mass += expf(logits[i] - top);
    double shift = top + log(mass);
    for (size_t i = 0; i < count; i++)
        logits[i] = (float)(logits[i] - shift);
    return best;
}

static void judge(void *context, int32_t row, __attribute__((unused)) int32_t thread) {
    const evaluation *self = context;
    verdict *result = &self->verdicts[self->done + (size_t)row];
    size_t count = self->shared_logits, best[2] = {0};
    for (int i = 0; i < self->runner_count; i++) {
        float *logits = self->runners[i].logits + (size_t)row * self->runners[i].vocab_size;
        best[i] = normalize(logits, count);
        result->surprises[i] = -logits[self->targets[row]];
    }
    if (self->runner_count == 1)
        return;
    const float *own = self->runners[0].logits + (size_t)row * self->runners[0].vocab_size;
    const float *truth = self->runners[1].logits + (size_t)row * self->runners[1].vocab_size;
    for (size_t i = 0; i < count; i++)
        result->divergence += expf(truth[i]) * (truth[i] - own[i]);
    result->agrees = best[0] == best[1];
}

static bool run_step(evaluation *self, int32_t *tokens, int32_t position, int32_t count,
                     ingle_error *error) {
    for (runner *at = self->runners; at < self->runners + self->runner_count; at++) {
        step_output outputs[STEP_TOKENS];
        int32_t saves[STEP_TOKENS];
        for (int32_t row = 0; row < count; row++) {
            outputs[row] =
                (step_output){.row = row, .logits = at->logits + (size_t)row * at->vocab_size};
            saves[row] = row == count - 1 ? 0 : -1;
        }
        step batch = {count, tokens, 1,       &(step_sequence){0, count, position, self->pages},
                      count, count,  outputs, .saves = saves};
        if (!backend_run(at->place.device, &batch, error))
            return false;
    }
    self->targets = tokens + 1;
    thread_pool_for(self->workers, count, judge, self);
    self->done += (size_t)count;
    return true;
}

static bool run_all(evaluation *self, const ingle_evaluate_options *options, ingle_error *error) {
    const corpus *text = &self->text;
    size_t total = text->token_count - text->count;
    if (options->max_tokens > 0)
        total = MIN(total, (size_t)options->max_tokens);
    for (size_t i = 0; i < text->count; i++)
        for (size_t at = 0, count;
             (count = MIN(corpus_length(text, i) - 1 - at, total - self->done)); at += count) {
            count = MIN(count, STEP_TOKENS);
            if (!report((reporter){options->on_progress, options->user}, "Evaluating", self->done,
                        total, error) ||
                !run_step(self, text->tokens + corpus_start(text, i) + at, (int32_t)at,
                          (int32_t)count, error))
                return false;
        }
    return true;
}

static int compare_divergences(const void *left, const void *right) {
    double a = ((const verdict *)left)->divergence, b = ((const verdict *)right)->divergence;
    return (a > b) - (a < b);
}

static bool summarize(const evaluation *self, ingle_evaluation *result, ingle_error *error) {
    double count = (double)self->done, surprises[2] = {0};
    for (const verdict *at = self->verdicts; at < self->verdicts + self->done; at++) {
        surprises[0] += at->surprises[0];
        surprises[1] += at->surprises[1];
        result->kl += at->divergence / count;
        result->top1 += at->agrees;
    }
    if (!isfinite(surprises[0] + surprises[1] + result->kl))
        return error_set(error, INGLE_ERROR_FORMAT,
                         "the logits are not finite, so a checkpoint may be damaged");
    qsort(self->verdicts, self->done, sizeof *self->verdicts, compare_divergences);
    result->tokens = (int32_t)self->done;
    result->perplexity = exp(surprises[0] / count);
    result->reference_perplexity = self->runner_count > 1 ? exp(surprises[1] / count) : 0;
    result->top1 /= count;
    result->kl_p99 = self->verdicts[DIV_UP(self->done * 99, 100) - 1].divergence;
    return true;
}

bool ingle_evaluate(const char *name, const ingle_model_options *loading,
                    const ingle_evaluate_options *options, ingle_evaluation *result,
                    ingle_error *error) {
    evaluation self = {0};
    *result = (ingle_evaluation){0};
    bool ok = set_up(&self, name, loading ? loading : &(ingle_model_options){0}, options,
                     &result->context, error) &&
              run_all(&self, options, error) && summarize(&self, result, error);
    for (runner *at = self.runners; at < self.runners + COUNT_OF(self.runners); at++) {
        ok = subject_check_files(&at->model, error) && ok;
        backend_close(at->place.device);
        subject_close(&at->model);
        free(at->logits);
    }
    corpus_free(&self.text);
    thread_pool_free(self.workers);
    free(self.pages);
    free(self.verdicts);
    return ok;
}
