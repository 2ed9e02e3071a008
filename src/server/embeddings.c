/* POST /v1/embeddings */
#include "base/memory.h"
#include "server/inputs.h"
#include "server/openai.h"
#include "server/writer.h"

#include <inttypes.h>
#include <math.h>
#include <openssl/evp.h>
#include <strings.h>

static int32_t full_size(const job *self) {
    return ingle_model_describe(self->served->model)->hidden_size;
}

/* An index of a chat model's vectors looks sound, and is of no use with the model that was meant.
 */
static bool check_name(job *self, json_object *body) {
    const char *name = json_get_string(body, "model"), *own = job_model_name(self);
    if (!name || !*name || strcasecmp(name, own) == 0 ||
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

static bool read_embedding(job *self, json_object *body) {
    static const unsupported_field unsupported[] = {
        {"truncate_prompt_tokens"},     {"add_special_tokens", "true"}, {"stream", "false"},
        {"normalize", "true"},          {"use_activation", "true"},     {"embd_normalize", "2"},
        {"embed_dtype", "\"float32\""}, {"output_dimension"},           {0},
    };
    static const char *const encodings[] = {"float", "base64", NULL};
    failure *problem = &self->problem;
    int encoding = 0;
    self->options.embed = true;
    self->format.dimensions = full_size(self);
    bool ok =
        check_ids(self, body) && check_name(self, body) &&
        fields_refuse(body, unsupported, problem) && inputs_read_salt(self, body) &&
        field_word(body, "encoding_format", encodings, &encoding, problem) &&
        field_integer(body, "dimensions", 1, full_size(self), &self->format.dimensions, problem) &&
        inputs_read_prompts(self, body, "input");
    self->format.base64 = encoding == 1;
    return ok;
}

static double length_of(const float *values, int32_t count) {
    double squares = 0;
    for (int32_t i = 0; i < count; i++)
        squares += (double)values[i] * values[i];
    return sqrt(squares);
}

/* A vector of length 1 still has that length when it has been cut short. */
static void shorten(float *values, int32_t count, int32_t kept) {
    double length = length_of(values, kept);
    if (kept < count && length > 0 && fabs(length_of(values, count) - 1) < 1e-5)
        for (int32_t i = 0; i < kept; i++)
            values[i] = (float)(values[i] / length);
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
    float *values = mem_copy(event->embedding, (size_t)full_size(self), sizeof *values);
    choice->text.failed |= !values;
    if (!values)
        return;
    shorten(values, full_size(self), self->format.dimensions);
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

const protocol embeddings_protocol = {read_embedding, take, finish};
