/* POST /v1/embeddings */
#include "base/memory.h"
#include "server/inputs.h"
#include "server/openai.h"
#include "server/writer.h"

#include <inttypes.h>
#include <math.h>
#include <openssl/evp.h>

static int32_t full_size(const job *self) {
    return ingle_model_describe(self->served->model)->hidden_size;
}

static bool read_embedding(job *self, json_object *body) {
    static const unsupported_field unsupported[] = {
        {"truncate_prompt_tokens"}, {"add_special_tokens", "true"}, {"stream", "false"}, {0}};
    static const char *const encodings[] = {"float", "base64", NULL};
    failure *problem = &self->problem;
    int encoding = 0;
    self->options.embed = true;
    self->format.dimensions = full_size(self);
    bool ok =
        fields_refuse(body, unsupported, problem) &&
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
    write_string(out, self->served->name);
    buffer_add_format(out,
                      ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"total_tokens\":%" PRId64 "}}",
                      self->usage.prompt_tokens, self->usage.prompt_tokens);
}

const dialect embeddings_dialect = {read_embedding, take, finish};
