/* POST /v1/rerank, /v2/rerank and /rerank: one form for Cohere's, Jina's and vLLM's clients, and
 * Text Embeddings Inference's for a request that has `texts`. */
#include "base/memory.h"
#include "server/inputs.h"
#include "server/openai.h"
#include "server/text_inputs.h"
#include "server/writer.h"

#include <inttypes.h>

typedef struct ranked {
    int32_t index;
    float score;
} ranked;

typedef struct ranking {
    ranked *results;
    int32_t kept;
    bool is_bare; /* the reply is a list, with each text as a string */
    bool returns_documents;
} ranking;

/* A string, or an object with "text". NULL if it is neither. */
static json_object *text_of(json_object *value) {
    json_object *text =
        json_object_is_type(value, json_type_object) ? json_get(value, "text") : value;
    return json_object_is_type(text, json_type_string) ? text : NULL;
}

static bool add_document(job *self, ingle_text query, json_object *document, size_t index,
                         const ingle_input_options *options) {
    const ranking *state = self->state;
    if (!text_of(document))
        return failure_invalid(
            &self->problem, self->prompt_field,
            "must hold strings, or objects with \"text\", and item %zu is neither", index);
    ingle_text text = text_inputs_view(text_of(document));
    if (!text_inputs_add(
            self, index,
            ingle_pair_prompt(self->served->model, query, text, options, &self->problem.error),
            false))
        return false;
    buffer quoted = {0};
    if (state->returns_documents)
        write_text(&quoted, text.text, text.size);
    bool ok =
        job_keep(self, quoted.failed ? NULL : buffer_string(&quoted), &self->prompts[index].text);
    buffer_free(&quoted);
    return ok;
}

static bool read_settings(job *self, json_object *body, ingle_input_options *options) {
    static const unsupported_field unsupported[] = {
        {"rank_fields", "[\"text\"]"},  {"max_chunks_per_doc", "1"},
        {"raw_scores", "false"},        {"use_activation", "true"},
        {"activation", "true"},         {"stream", "false"},
        {"return_embeddings", "false"}, {0}};
    ranking *state = self->state;
    failure *problem = &self->problem;
    bool ok = fields_refuse(body, unsupported, problem) && inputs_read_salt(self, body) &&
              field_integer(body, "top_k", 0, INT32_MAX, &state->kept, problem) &&
              field_integer(body, "top_n", 0, INT32_MAX, &state->kept, problem) &&
              field_switch(body, "return_text", &state->returns_documents, problem) &&
              field_switch(body, "return_documents", &state->returns_documents, problem) &&
              field_integer(body, "max_tokens_per_doc", 0, INT32_MAX, &options->max_document_tokens,
                            problem);
    options->truncation = options->max_document_tokens ? INGLE_TRUNCATE_END : INGLE_TRUNCATE_NONE;
    return ok && text_inputs_read(self, body, options);
}

static bool read_request(job *self, json_object *body) {
    ranking *state = self->state = arena_array(&self->memory, 1, sizeof *state);
    failure *problem = &self->problem;
    if (!state)
        return failure_memory(problem);
    state->is_bare = json_get(body, "texts") && !json_get(body, "documents");
    state->returns_documents = !state->is_bare;
    const char *name = state->is_bare ? "texts" : "documents";
    json_object *documents = NULL, *query = text_of(json_get(body, "query"));
    ingle_input_options options = {0};
    self->options.rerank = true;
    if (!field_required(body, "query", problem) ||
        (!query && !failure_invalid(problem, "query", "must be a string")) ||
        !field_required(body, name, problem) ||
        !field_typed(body, name, json_type_array, &documents, problem) ||
        !read_settings(self, body, &options))
        return false;
    size_t count = json_length(documents);
    if (count == 0) {
        self->protocol->finish(self);
        return true;
    }
    bool ok = job_make_prompts(self, count, name) &&
              ((state->results = arena_array(&self->memory, count, sizeof *state->results)) ||
               failure_memory(problem));
    for (size_t i = 0; ok && i < count; i++)
        ok = add_document(self, text_inputs_view(query), json_object_array_get_idx(documents, i), i,
                          &options);
    return ok;
}

static void take(job *self, job_choice *choice, const ingle_event *event) {
    ranking *state = self->state;
    state->results[choice->index] = (ranked){choice->index, event->score};
}

static int best_first(const void *first, const void *second) {
    const ranked *a = first, *b = second;
    return a->score != b->score ? (a->score < b->score) - (a->score > b->score)
                                : a->index - b->index;
}

static void write_results(job *self) {
    const ranking *state = self->state;
    buffer *out = &self->output;
    int32_t count = state->kept ? MIN(state->kept, self->choice_count) : self->choice_count;
    if (count)
        qsort(state->results, (size_t)self->choice_count, sizeof *state->results, best_first);
    buffer_add_byte(out, '[');
    for (const ranked *result = state->results; count-- > 0; result++) {
        buffer_add_format(out, "{\"index\":%d,\"%s\":", result->index,
                          state->is_bare ? "score" : "relevance_score");
        write_float(out, result->score);
        if (state->returns_documents) {
            buffer_add_string(out, state->is_bare ? ",\"text\":" : ",\"document\":{\"text\":");
            buffer_add_string(out, self->prompts[result->index].text);
            buffer_add_string(out, state->is_bare ? "" : "}");
        }
        buffer_add_string(out, count ? "}," : "}");
    }
    buffer_add_byte(out, ']');
}

static void finish(job *self) {
    const ranking *state = self->state;
    buffer *out = &self->output;
    if (state->is_bare) {
        write_results(self);
        return;
    }
    buffer_add_format(out,
                      "{\"id\":\"rerank-%016" PRIx64 "\",\"object\":\"list\",\"model\":", self->id);
    write_string(out, job_model_name(self));
    buffer_add_string(out, ",\"results\":");
    write_results(self);
    int64_t tokens = self->usage.prompt_tokens;
    buffer_add_format(out,
                      ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"total_tokens\":%" PRId64
                      "},\"meta\":{\"tokens\":{\"input_tokens\":%" PRId64 "}}}",
                      tokens, tokens, tokens);
}

const protocol rerank_protocol = {read_request, take, finish, .purpose = INGLE_PURPOSE_RERANK};
