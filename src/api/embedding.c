/* Embedding texts, and scoring documents, from start to finish. */
#include "api/model.h"
#include "base/memory.h"
#include "base/vectors.h"

#include <string.h>

enum { MOST_QUEUED = 1024 };

typedef struct batch {
    ingle_model *model;
    ingle_input_options options;
    const ingle_text *query; /* NULL if the texts are to be embedded */
    size_t count;
    float *results;
    size_t width; /* of each */
    ingle_prompt **prompts;
    ingle_request *queued[MOST_QUEUED]; /* by index, round and round */
} batch;

static bool blame(const batch *self, size_t index, ingle_error *error) {
    return error_prefix(error, "%s %zu", self->query ? "document" : "text", index);
}

static bool goes_on(const batch *self, size_t done, ingle_error *error) {
    return !self->options.on_progress || self->options.on_progress(self->options.user, done) ||
           error_set(error, INGLE_ERROR_CANCELLED, "cancelled");
}

/* All of them first, so that a bad one costs no work. */
static bool make_prompts(batch *self, const ingle_text *texts, ingle_error *error) {
    for (size_t i = 0; i < self->count; i++) {
        self->prompts[i] =
            self->query
                ? ingle_pair_prompt(self->model, *self->query, texts[i], &self->options, error)
                : ingle_text_prompt(self->model, texts[i], &self->options, error);
        if (!self->prompts[i])
            return blame(self, i, error);
        if (i % MOST_QUEUED == 0 && !goes_on(self, 0, error))
            return false;
    }
    return true;
}

static bool take_result(batch *self, size_t index, ingle_error *error) {
    ingle_request **request = &self->queued[index % MOST_QUEUED];
    ingle_event event;
    while (!ingle_request_next(*request, -1, &event) || event.kind != INGLE_EVENT_FINISH)
        continue;
    float *result = self->results + index * self->width;
    bool ok = !event.error || error_pass(event.error, error) || blame(self, index, error);
    if (ok && self->query)
        *result = event.score;
    else if (ok)
        vector_shorten(event.embedding, self->model->info.embedding_size, result,
                       (int32_t)self->width, false);
    ingle_request_free(*request);
    *request = NULL;
    return ok;
}

static bool run_prompts(batch *self, ingle_error *error) {
    ingle_request_options options;
    ingle_request_defaults(self->model, &options);
    *(self->query ? &options.rerank : &options.embed) = true;
    options.lora = self->options.lora;
    for (size_t done = 0, next = 0; done < self->count; done++) {
        for (; next < MIN(self->count, done + MOST_QUEUED); next++)
            if (!(self->queued[next % MOST_QUEUED] =
                      ingle_submit(self->model, self->prompts[next], &options, error)))
                return blame(self, next, error);
        if (!take_result(self, done, error) || !goes_on(self, done + 1, error))
            return false;
    }
    return true;
}

static bool run(batch *self, const ingle_text *texts, ingle_error *error) {
    ingle_purpose wanted = self->query ? INGLE_PURPOSE_RERANK : INGLE_PURPOSE_EMBED;
    bool ok = ingle_purpose_check(self->model->info.purpose, wanted, NULL, error) &&
              api_has_engine(self->model, error) &&
              error_pass(&self->model->pooling_fault, error) &&
              ((self->prompts = mem_array(self->count + 1, sizeof(ingle_prompt *))) ||
               error_memory(error)) &&
              make_prompts(self, texts, error) && run_prompts(self, error);
    for (size_t i = 0; i < MOST_QUEUED; i++)
        ingle_request_free(self->queued[i]);
    for (size_t i = 0; self->prompts && i < self->count; i++)
        ingle_prompt_free(self->prompts[i]);
    free(self->prompts);
    return ok;
}

bool ingle_embed(ingle_model *model, const ingle_text *texts, size_t count,
                 const ingle_input_options *options, float *embeddings, ingle_error *error) {
    batch self = {model, options ? *options : (ingle_input_options){0}, .count = count};
    int32_t size = model->info.embedding_size, kept = self.options.dimensions;
    if (kept < 0 || kept > size)
        return error_set(error, INGLE_ERROR_ARGUMENT, "dimensions must be from 1 to %d", size);
    self.results = embeddings;
    self.width = (size_t)(kept ? kept : size);
    return run(&self, texts, error);
}

bool ingle_rerank(ingle_model *model, ingle_text query, const ingle_text *documents, size_t count,
                  const ingle_input_options *options, float *scores, ingle_error *error) {
    batch self = {model, options ? *options : (ingle_input_options){0}, &query, count, .width = 1};
    self.results = scores;
    return run(&self, documents, error);
}
