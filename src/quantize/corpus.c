#include "quantize/corpus.h"

#include "base/buffer.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <string.h>

static bool add_tokens(corpus *self, const int32_t *tokens, size_t count, ingle_error *error) {
    if (!MEM_GROW(self->tokens, self->token_capacity, self->token_count + count + 1))
        return error_memory(error);
    memcpy(self->tokens + self->token_count, tokens, count * sizeof *tokens);
    self->token_count += count;
    return true;
}

bool corpus_add(corpus *self, const int32_t *tokens, size_t count, ingle_error *error) {
    if (!MEM_GROW(self->ends, self->capacity, self->count + 1))
        return error_memory(error);
    if (!add_tokens(self, tokens, count, error))
        return false;
    self->ends[self->count++] = self->token_count;
    return true;
}

void corpus_free(corpus *self) {
    free(self->tokens);
    free(self->ends);
    *self = (corpus){0};
}

bool corpus_sample(corpus *self, const corpus *from, size_t first, size_t tokens, size_t chunk,
                   ingle_error *error) {
    size_t total = 0, seen = 0, start = self->token_count;
    for (size_t i = first; i < from->count; i++)
        total += MIN(corpus_length(from, i), chunk);
    for (size_t i = first; i < from->count; i++) {
        size_t taken = self->token_count - start, length = MIN(corpus_length(from, i), chunk);
        if (taken < tokens && taken * total <= seen * tokens &&
            !corpus_add(self, from->tokens + corpus_start(from, i), MIN(length, tokens - taken),
                        error))
            return false;
        seen += length;
    }
    return true;
}

/* ---- Reading --------------------------------------------------------------------------------- */

typedef struct reader {
    corpus *made;
    const ingle_model *model;
    size_t chunk;
    int32_t *opening; /* what the tokenizer puts before a text */
    size_t opening_count;
} reader;

static bool find_opening(reader *self, ingle_error *error) {
    size_t count, bare_count;
    self->opening = ingle_tokenize(self->model, "a", 1, INGLE_ADD_SPECIAL, &count, error);
    int32_t *bare =
        self->opening ? ingle_tokenize(self->model, "a", 1, 0, &bare_count, error) : NULL;
    if (!bare)
        return false;
    while (bare_count && self->opening_count + bare_count < count &&
           self->opening[self->opening_count] != bare[0])
        self->opening_count++;
    free(bare);
    return self->opening_count < self->chunk ||
           error_set(error, INGLE_ERROR_ARGUMENT, "a chunk of %zu tokens has no room for text",
                     self->chunk);
}

static bool add_document(const reader *self, const int32_t *tokens, size_t count,
                         ingle_error *error) {
    size_t opening = self->opening_count, room = self->chunk - opening;
    bool is_opened = count >= opening && !memcmp(tokens, self->opening, opening * sizeof *tokens);
    for (size_t at = is_opened ? opening : 0; at < count; at += room)
        if (!add_tokens(self->made, self->opening, opening, error) ||
            !corpus_add(self->made, tokens + at, MIN(count - at, room), error))
            return false;
    return true;
}

static bool add_text(const reader *self, const char *text, size_t size, ingle_error *error) {
    size_t count;
    int32_t *tokens = ingle_tokenize(self->model, text, size, 0, &count, error);
    bool ok = tokens && add_document(self, tokens, count, error);
    free(tokens);
    return ok;
}

static bool add_chat(const reader *self, json_object *messages, json_object *tools,
                     ingle_error *error) {
    ingle_conversation chat = {.messages_json = json_object_to_json_string(messages),
                               .tools_json = tools ? json_object_to_json_string(tools) : NULL,
                               .no_generation_prompt = true};
    ingle_prompt *prompt = ingle_apply_template(self->model, &chat, error);
    bool ok = prompt && add_document(self, prompt->tokens, prompt->count, error);
    ingle_prompt_free(prompt);
    return ok;
}

static json_object *first_item(const json_object *value) {
    return json_length(value) ? json_object_array_get_idx(value, 0) : NULL;
}

static bool is_chat(const json_object *value) {
    return json_get(first_item(value), "role") != NULL;
}

static bool add_record(const reader *self, json_object *record, ingle_error *error) {
    if (is_chat(record))
        return add_chat(self, record, NULL, error);
    if (json_get(record, "messages"))
        return add_chat(self, json_get(record, "messages"), json_get(record, "tools"), error);
    json_object *parts[] = {json_get(record, "prompt"), json_get(record, "completion")};
    if (json_get(record, "text") || json_object_is_type(record, json_type_string)) {
        parts[0] = json_get(record, "text") ? json_get(record, "text") : record;
        parts[1] = NULL;
    }
    if (!json_object_is_type(parts[0], json_type_string) ||
        (parts[1] && !json_object_is_type(parts[1], json_type_string)))
        return error_set(error, INGLE_ERROR_FORMAT,
                         "it needs a string in \"text\" or in \"prompt\", or \"messages\"");
    buffer text = {0};
    for (size_t i = 0; i < COUNT_OF(parts) && parts[i]; i++)
        buffer_add(&text, json_object_get_string(parts[i]),
                   (size_t)json_object_get_string_len(parts[i]));
    bool ok =
        text.failed ? error_memory(error) : add_text(self, buffer_string(&text), text.size, error);
    buffer_free(&text);
    return ok;
}

static bool is_comment(ingle_corpus line) {
    return line.size && (*line.text == '#' || (line.size > 1 && !memcmp(line.text, "//", 2)));
}

static void advance(ingle_corpus *text, size_t size) {
    *text = (ingle_corpus){text->text + size, text->size - size};
}

/* Takes the next line that is neither blank nor a comment off the text, counting lines. Empty at
 * the end. */
static ingle_corpus next_line(ingle_corpus *text, size_t *number) {
    ingle_corpus line;
    do {
        for (; text->size && *text->text && strchr(" \t\r\n", *text->text); advance(text, 1))
            *number += *text->text == '\n' ||
                       (*text->text == '\r' && (text->size == 1 || text->text[1] != '\n'));
        line = (ingle_corpus){text->text};
        while (line.size < text->size && line.text[line.size] != '\n' &&
               line.text[line.size] != '\r')
            line.size++;
        advance(text, line.size);
    } while (is_comment(line));
    return line;
}

/* The value that a text is, if it begins with one of `openers`; or NULL. */
static json_object *try_json(ingle_corpus text, const char *openers) {
    json_object *value = NULL;
    if (text.size && strchr(openers, *text.text))
        json_parse(text.text, text.size, JSON_PYTHON, &value, NULL);
    return value;
}

static bool is_record(ingle_corpus line) {
    json_object *value = try_json(line, "{[");
    bool found =
        json_object_is_type(value, json_type_object) || is_chat(value) || json_length(value) > 1;
    json_object_put(value);
    return found;
}

/* Prose may have quotations, so strings count only if there is nothing else. Records count if they
 * are half of the lines, or all but a heading, so that neither that nor a broken line turns them
 * into prose. */
static bool is_json_lines(ingle_corpus text) {
    enum { MAX_HEADING_LINES = 20 };
    size_t lines = 0, records = 0, strings = 0, heading = 0;
    for (ingle_corpus line; (line = next_line(&text, &(size_t){0})).size; lines++) {
        json_object *string = strings == lines ? try_json(line, "\"") : NULL;
        strings += string != NULL;
        json_object_put(string);
        records += is_record(line);
        heading += !records;
    }
    return lines && (strings == lines || 2 * records >= lines ||
                     (records > 1 && heading + records == lines && heading <= MAX_HEADING_LINES));
}

/* Whether it opens an object with a key, or a list of strings or of such objects. */
static bool opens_like_json(ingle_corpus text) {
    char last = 0;
    for (; text.size && *text.text && strchr("[{ \t\r\n", *text.text); advance(&text, 1))
        if (*text.text == '[' || *text.text == '{')
            last = *text.text;
    return last && text.size && (*text.text == '"' || (*text.text == '\'' && last == '{'));
}

/* What may be JSON, after any comments or a title of a few lines; or nothing. */
static ingle_corpus find_json(ingle_corpus text, size_t *title_lines) {
    enum { MAX_TITLE_LINES = 4 };
    const char *end = text.text + text.size;
    for (*title_lines = 0; *title_lines <= MAX_TITLE_LINES; ++*title_lines) {
        ingle_corpus rest = next_line(&text, &(size_t){0});
        rest.size = (size_t)(end - rest.text);
        if (opens_like_json(rest) || (!*title_lines && rest.size && *rest.text == '['))
            return rest;
    }
    return (ingle_corpus){0};
}

static bool add_lines(const reader *self, ingle_corpus text, ingle_error *error) {
    size_t number = 1;
    for (ingle_corpus line; (line = next_line(&text, &number)).size;) {
        json_object *record = NULL;
        bool ok = json_parse(line.text, line.size, JSON_PYTHON, &record, error) &&
                  add_record(self, record, error);
        json_object_put(record);
        if (!ok)
            return error_prefix(error, "line %zu of the JSON Lines", number);
    }
    return true;
}

/* A JSON file may hold one record, or a list of them. */
static bool add_json(const reader *self, json_object *whole, ingle_error *error) {
    if (!first_item(whole) || is_chat(whole))
        return add_record(self, whole, error) || error_prefix(error, "the JSON");
    for (size_t i = 0; i < json_length(whole); i++)
        if (!add_record(self, json_object_array_get_idx(whole, i), error))
            return error_prefix(error, "item %zu of the JSON", i + 1);
    return true;
}

/* Whether the whole text is one code fence, unlike prose that opens with an example. */
static bool is_one_fence(ingle_corpus text) {
    size_t fences = 0;
    bool ends_with_one = false;
    for (ingle_corpus line; (line = next_line(&text, &(size_t){0})).size; fences += ends_with_one) {
        ends_with_one = line.size >= 3 && !memcmp(line.text, "```", 3);
        if (!fences && !ends_with_one)
            return false;
    }
    return fences == 1 || (fences == 2 && ends_with_one);
}

static bool add_file(const reader *self, ingle_corpus text, ingle_error *error) {
    size_t title_lines;
    ingle_corpus json = find_json(text, &title_lines);
    json_object *whole = NULL;
    ingle_error fault = {0};
    bool ok = json.size && json_parse(json.text, json.size, JSON_PYTHON, &whole, &fault);
    bool is_fenced = title_lines == 1 && json.size && is_one_fence(text);
    if ((ok && title_lines) || is_fenced)
        ok = error_set(error, INGLE_ERROR_FORMAT, "the JSON has other text around it; remove that");
    else if (ok)
        ok = add_json(self, whole, error);
    else if (is_json_lines(text))
        ok = add_lines(self, text, error);
    else if (!title_lines && opens_like_json(json))
        ok = error_set(error, fault.status,
                       "the text begins as JSON, but is neither that nor JSON Lines: %s",
                       fault.message);
    else
        ok = add_text(self, text.text, text.size, error);
    json_object_put(whole);
    return ok;
}

bool corpus_read(corpus *self, const ingle_model *model, ingle_corpus text, size_t chunk,
                 ingle_error *error) {
    if (text.size > INGLE_MAX_CORPUS_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "the text is larger than %s; give a part of it",
                         string_bytes(INGLE_MAX_CORPUS_BYTES).text);
    if (!text.text)
        text = (ingle_corpus){""};
    size_t mark = utf8_bom_size(text.text, text.size);
    text = (ingle_corpus){text.text + mark, text.size - mark};
    reader work = {self, model, chunk};
    bool ok = find_opening(&work, error) && add_file(&work, text, error);
    free(work.opening);
    int32_t vocab_size = ingle_model_describe(model)->vocab_size;
    for (size_t i = 0; ok && i < self->token_count; i++)
        ok = self->tokens[i] < vocab_size ||
             error_set(error, INGLE_ERROR_FORMAT,
                       "the tokenizer gives the id %d, but the model has only %d tokens",
                       self->tokens[i], vocab_size);
    return ok &&
           (self->token_count > self->count ||
            error_set(error, INGLE_ERROR_FORMAT, "the text is empty, or only one token long"));
}
