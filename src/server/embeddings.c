/* POST /v1/embeddings, and Ollama's /api/embed and /api/embeddings. */
#include "base/memory.h"
#include "base/vectors.h"
#include "server/inputs.h"
#include "server/ollama.h"
#include "server/openai.h"
#include "server/text_inputs.h"
#include "server/writer.h"

#include <inttypes.h>
#include <openssl/evp.h>

static int32_t full_size(const job *self) {
    return ingle_model_describe(self->served->model)->embedding_size;
}

/* An index of a chat model's vectors looks sound, and is of no use with the model that was meant.
 */
static bool check_name(job *self, json_object *body) {
    const char *name = json_get_string(body, "model"), *own = job_model_name(self);
    if (!name || !*name || job_names_match(name, own) ||
        ingle_model_describe(self->served->model)->is_embedder)
        return true;
    error_write(&self->problem.error, INGLE_ERROR_NOT_FOUND,
                "model \"%.200s\" is not served here, and %.300s was not made for embedding. Serve "
                "an embedding model, or set model to \"%.300s\" to get its vectors all the same",
                name, own, own);
    failure_write(&self->problem, 404, "model_not_found", "model");
    return false;
}

static bool starts_with_id(json_object *list) {
    return json_length(list) && json_is_number(json_object_array_get_idx(list, 0));
}

/* Nothing in a list of ids tells which tokenizer made it. */
static bool check_ids(job *self, json_object *body) {
    json_object *input = json_get(body, "input");
    bool are_own = false, has_ids = starts_with_id(input);
    for (size_t i = 0; !has_ids && i < json_length(input); i++)
        has_ids = starts_with_id(json_object_array_get_idx(input, i));
    return field_switch(body, "model_token_ids", &are_own, &self->problem) &&
           (!has_ids || are_own ||
            failure_invalid(&self->problem, "input",
                            "holds token ids, which may be another tokenizer's. Send text: in "
                            "LangChain, pass check_embedding_ctx_length=False. If the ids are this "
                            "model's, add \"model_token_ids\": true"));
}

/* Token ids are the caller's own, so their cut is a plain one. */
static bool add_ids(job *self, json_object *list, size_t index,
                    const ingle_input_options *options) {
    size_t most = (size_t)served_model_context(self->served);
    most = options->max_tokens ? MIN(most, (size_t)options->max_tokens) : most;
    ingle_prompt prompt;
    if (!json_object_is_type(list, json_type_array))
        return failure_invalid(&self->problem, self->prompt_field,
                               "must be a string, an array of token ids, or an array of either");
    if (!inputs_read_tokens(self, list, self->prompt_field, &prompt))
        return false;
    if (options->truncation && prompt.count > most) {
        prompt.tokens += options->truncation == INGLE_TRUNCATE_START ? prompt.count - most : 0;
        prompt.count = most;
    }
    return job_set_prompt(self, index, &prompt);
}

static bool read_inputs(job *self, json_object *body, const char *name,
                        const ingle_input_options *options) {
    json_object *field = json_get(body, name);
    bool is_list = json_length(field) && !starts_with_id(field);
    bool ok = field_required(body, name, &self->problem) &&
              job_make_prompts(self, is_list ? json_length(field) : 1, name);
    for (size_t i = 0; ok && i < self->prompt_count; i++) {
        json_object *input = is_list ? json_object_array_get_idx(field, i) : field;
        if (json_object_is_type(input, json_type_string))
            ok = text_inputs_add(self, i,
                                 ingle_text_prompt(self->served->model, text_inputs_view(input),
                                                   options, &self->problem.error),
                                 !is_list);
        else
            ok = add_ids(self, input, i, options) ||
                 (is_list && error_prefix(&self->problem.error, "%s[%zu]", name, i));
    }
    return ok;
}

static bool read_embedding(job *self, json_object *body) {
    static const unsupported_field unsupported[] = {
        {"add_special_tokens", "true"}, {"stream", "false"},
        {"normalize", "true"},          {"use_activation", "true"},
        {"embd_normalize", "2"},        {"embed_dtype", "\"float32\""},
        {"output_dimension"},           {0},
    };
    static const char *const encodings[] = {"float", "base64", NULL};
    failure *problem = &self->problem;
    int encoding = 0;
    ingle_input_options options = {0};
    self->options.embed = true;
    self->format.dimensions = full_size(self);
    bool ok =
        check_ids(self, body) && check_name(self, body) &&
        fields_refuse(body, unsupported, problem) && inputs_read_salt(self, body) &&
        field_word(body, "encoding_format", encodings, &encoding, problem) &&
        field_integer(body, "dimensions", 1, full_size(self), &self->format.dimensions, problem) &&
        text_inputs_read(self, body, &options) && read_inputs(self, body, "input", &options);
    self->format.base64 = encoding == 1;
    return ok;
}

static void write_base64(buffer *out, const float *values, int32_t count) {
    int bytes = count * (int)sizeof *values;
    buffer_add_byte(out, '"');
    char *room = buffer_extend(out, (size_t)DIV_UP(bytes, 3) * 4);
    if (room)
        EVP_EncodeBlock((unsigned char *)room, (const unsigned char *)values, bytes);
    buffer_add_byte(out, '"');
}

static void write_floats(buffer *out, const float *values, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        buffer_add_byte(out, i ? ',' : '[');
        write_float(out, values[i]);
    }
    buffer_add_byte(out, ']');
}

static void take(job *self, job_choice *choice, const ingle_event *event) {
    if (!event->embedding)
        return;
    float *values = mem_array((size_t)self->format.dimensions, sizeof *values);
    choice->text.failed |= !values;
    if (!values)
        return;
    vector_shorten(event->embedding, full_size(self), values, self->format.dimensions,
                   self->format.normalizes);
    (self->format.base64 ? write_base64 : write_floats)(&choice->text, values,
                                                        self->format.dimensions);
    free(values);
}

static void finish(job *self) {
    buffer *out = &self->output;
    buffer_add_string(out, "{\"object\":\"list\",\"data\":[");
    for (int32_t i = 0; i < self->choice_count; i++) {
        buffer_add_format(
            out, "%s{\"object\":\"embedding\",\"index\":%d,\"embedding\":", i ? "," : "", i);
        write_moved(out, &self->choices[i].text);
        buffer_add_byte(out, '}');
    }
    buffer_add_string(out, "],\"model\":");
    write_string(out, job_model_name(self));
    buffer_add_format(out,
                      ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"total_tokens\":%" PRId64 "}}",
                      self->usage.prompt_tokens, self->usage.prompt_tokens);
}

const protocol embeddings_protocol = {read_embedding, take, finish, .purpose = INGLE_PURPOSE_EMBED};

/* ---- Ollama's -------------------------------------------------------------------------------- */

static void finish_batch(job *self) {
    ollama_open_reply(self);
    buffer_add_string(&self->output, ",\"embeddings\":[");
    for (int32_t i = 0; i < self->choice_count; i++) {
        buffer_add_string(&self->output, i ? "," : "");
        write_moved(&self->output, &self->choices[i].text);
    }
    buffer_add_byte(&self->output, ']');
    ollama_write_totals(self);
    buffer_add_byte(&self->output, '}');
}

static void finish_one(job *self) {
    buffer_add_string(&self->output, "{\"embedding\":");
    if (self->choice_count)
        write_moved(&self->output, &self->choices->text);
    buffer_add_string(&self->output, self->choice_count ? "}" : "[]}");
}

/* With no text, it only loads the model. */
static bool read_texts(job *self, json_object *body, const char *name, bool truncates) {
    json_object *input = json_get(body, name);
    size_t window;
    bool are_texts = !input || json_object_is_type(input, json_type_string) ||
                     json_object_is_type(input, json_type_array);
    for (size_t i = 0; i < json_length(input); i++)
        are_texts &= json_object_is_type(json_object_array_get_idx(input, i), json_type_string);
    if (!are_texts)
        return failure_invalid(&self->problem, name, "must be a string or an array of strings");
    if (!ollama_read_model(self, body, &window) || !check_name(self, body) ||
        !inputs_read_salt(self, body))
        return false;
    self->options.embed = true;
    ingle_input_options options = {truncates ? INGLE_TRUNCATE_END : INGLE_TRUNCATE_NONE,
                                   truncates ? (int32_t)MIN(window, INT32_MAX) : 0};
    if (!self->format.dimensions)
        self->format.dimensions = full_size(self);
    if (json_length(input) || json_object_get_string_len(input))
        return read_inputs(self, body, name, &options);
    self->protocol->finish(self);
    return true;
}

static bool read_batch(job *self, json_object *body) {
    bool truncates = true;
    self->format.normalizes = true;
    return field_switch(body, "truncate", &truncates, &self->problem) &&
           field_integer(body, "dimensions", 0, full_size(self), &self->format.dimensions,
                         &self->problem) &&
           read_texts(self, body, "input", truncates);
}

static bool read_one(job *self, json_object *body) {
    return field_typed(body, "prompt", json_type_string, &(json_object *){NULL}, &self->problem) &&
           read_texts(self, body, "prompt", false);
}

const protocol ollama_embed_protocol = {read_batch, take, finish_batch, .peek = ollama_read_stay,
                                        .purpose = INGLE_PURPOSE_EMBED};
const protocol ollama_embeddings_protocol = {read_one, take, finish_one, .peek = ollama_read_stay,
                                             .purpose = INGLE_PURPOSE_EMBED};
