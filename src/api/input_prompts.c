/* A text to embed, or a pair to score, as tokens that fit the model. */
#include "api/model.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <string.h>

enum { MAX_SHARED_BYTES = 250000 }; /* of a query and a prompt, which are read for each input */

static bool check_shared(const char *what, size_t size, ingle_error *error) {
    return size <= MAX_SHARED_BYTES ||
           error_set(error, INGLE_ERROR_LIMIT, "the %s is longer than the limit of %s", what,
                     string_bytes(MAX_SHARED_BYTES).text);
}

static size_t most_tokens(const ingle_model *model, const ingle_input_options *options) {
    int32_t context = model->info.context ? model->info.context : model->info.trained_context;
    context = context ? context : INT32_MAX;
    return (size_t)(options->max_tokens ? MIN(options->max_tokens, context) : context);
}

/* `fixed` of the tokens cannot be left out. */
static bool check_length(size_t count, size_t fixed, size_t most,
                         const ingle_input_options *options, ingle_error *error) {
    if (count > most && !options->truncation)
        return error_set(error, INGLE_ERROR_CONTEXT,
                         "it has %zu tokens, and this model's maximum context length is %zu "
                         "tokens; split it, or ask for truncation",
                         count, most);
    return count <= most || fixed < most ||
           error_set(
               error, INGLE_ERROR_CONTEXT,
               "a limit of %zu tokens leaves no room for text, as the model adds %zu of its own",
               most, fixed);
}

/* Keeps the first `head` tokens and the last `tail`, and of the others as many as make `most`. */
static void cut(token_list *tokens, size_t head, size_t tail, size_t most, ingle_truncation side) {
    if (tokens->count <= most)
        return;
    size_t before = side == INGLE_TRUNCATE_START ? head : most - tail, after = most - before;
    memmove(tokens->ids + before, tokens->ids + tokens->count - after, after * sizeof *tokens->ids);
    tokens->count = most;
}

/* Leaves *prompt NULL if the options choose none. Every model has the first two names. */
static bool choose_prompt(const ingle_model *model, const ingle_input_options *options,
                          const char **prompt, ingle_error *error) {
    const json_object *named = model->rules.named_prompts;
    const char *name = options->prompt_name;
    if (options->max_tokens < 0 || options->max_document_tokens < 0 ||
        (unsigned)options->truncation > INGLE_TRUNCATE_START)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "a limit on tokens is negative, or the truncation is unknown");
    if (name && options->prompt)
        return error_set(error, INGLE_ERROR_ARGUMENT, "give a prompt or the name of one, not both");
    *prompt = name ? json_get_string(named, name) : options->prompt;
    static const char *const documents[] = {"document", "passage", "corpus"};
    bool is_document = name && strcmp(name, "document") == 0;
    for (size_t i = 0; is_document && !*prompt && i < COUNT_OF(documents); i++)
        *prompt = json_get_string(named, documents[i]);
    if (*prompt || !name || is_document || strcmp(name, "query") == 0)
        return true;
    buffer names = {0};
    for (struct lh_entry *entry = named ? json_object_get_object(named)->head : NULL; entry;
         entry = entry->next)
        buffer_add_format(&names, "%s%s", names.size ? ", " : "", (const char *)lh_entry_k(entry));
    error_write(error, INGLE_ERROR_ARGUMENT, "the model has no prompt named \"%.100s\"; it has %s",
                name, names.size ? buffer_string(&names) : "none");
    buffer_free(&names);
    return false;
}

/* Takes the tokens. */
static ingle_prompt *make_prompt(bool ok, token_list tokens, size_t second_text,
                                 ingle_error *error) {
    ingle_prompt *prompt = ok ? mem_array(1, sizeof *prompt) : NULL;
    if (ok && !prompt)
        (void)error_memory(error);
    if (prompt)
        *prompt = (ingle_prompt){tokens.ids, tokens.count, .second_text = second_text};
    else
        free(tokens.ids);
    return prompt;
}

/* ---- One text -------------------------------------------------------------------------------- */

/* The one of the checkpoint's prompts that the text begins with, if there is a default; or NULL. */
static const char *find_written_prompt(const buffer *prompts, ingle_text text) {
    for (size_t at = 0, length; at < prompts->size; at += length + 1)
        if ((length = strlen(prompts->data + at)) <= text.size &&
            memcmp(text.text, prompts->data + at, length) == 0)
            return prompts->data + at;
    return NULL;
}

static bool encode_after(const tokenizer *vocabulary, const char *prompt, ingle_text text,
                         bool add_special, token_list *tokens, ingle_error *error) {
    if (!prompt || !*prompt)
        return tokenizer_encode(vocabulary, text.text, text.size, NULL, add_special, tokens, error);
    buffer whole = {0};
    buffer_add_string(&whole, prompt);
    buffer_add(&whole, text.text, text.size);
    bool ok = whole.failed ? error_memory(error)
                           : tokenizer_encode(vocabulary, whole.data, whole.size, NULL, add_special,
                                              tokens, error);
    buffer_free(&whole);
    return ok;
}

ingle_prompt *ingle_text_prompt(const ingle_model *model, ingle_text text,
                                const ingle_input_options *options, ingle_error *error) {
    ingle_input_options given = options ? *options : (ingle_input_options){0};
    const tokenizer *vocabulary = model->rules.vocabulary;
    const char *prompt, *written = NULL;
    if (!api_has_tokenizer(model, error) || !choose_prompt(model, &given, &prompt, error) ||
        !check_shared("prompt", prompt ? strlen(prompt) : 0, error))
        return NULL;
    const buffer *usual = &model->rules.embedding_prompts;
    if (!prompt && text.size && usual->size && !(written = find_written_prompt(usual, text)))
        prompt = usual->data;
    token_list tokens = {0}, skipped = {0};
    size_t most = most_tokens(model, &given), head = tokenizer_opening_size(vocabulary),
           tail = tokenizer_closing_size(vocabulary);
    bool ok = encode_after(vocabulary, prompt, text, true, &tokens, error) &&
              encode_after(vocabulary, written ? written : prompt, (ingle_text){""}, false,
                           &skipped, error);
    if (!tail && tokens.count && tokenizer_is_special(vocabulary, tokens.ids[tokens.count - 1]))
        tail = 1; /* which may be the one that is pooled */
    head += skipped.count;
    ok = ok && check_length(tokens.count, head + tail, most, &given, error);
    if (ok)
        cut(&tokens, head, tail, most, given.truncation);
    free(skipped.ids);
    return make_prompt(ok, tokens, skipped.count && tokens.count ? MIN(head, tokens.count - 1) : 0,
                       error);
}

/* ---- A pair, in its tokenizer's frame -------------------------------------------------------- */

/* As tokenizers' longest_first. */
static void cut_pair(token_list *query, token_list *document, size_t room, ingle_truncation side) {
    token_list *shorter = query->count > document->count ? document : query;
    cut(shorter, 0, 0, room / 2, side);
    cut(shorter == query ? document : query, 0, 0, room - shorter->count, side);
}

static ingle_prompt *frame_pair(const ingle_model *model, const char *prompt, ingle_text query,
                                ingle_text document, const ingle_input_options *options,
                                ingle_error *error) {
    const tokenizer *vocabulary = model->rules.vocabulary;
    const pair_frame *frame = tokenizer_pair_frame(vocabulary);
    token_list first = {0}, second = {0}, all = {0};
    size_t fixed = frame->before.count + frame->between.count + frame->after.count,
           most = most_tokens(model, options);
    bool ok = encode_after(vocabulary, prompt, query, false, &first, error) &&
              encode_after(vocabulary, NULL, document, false, &second, error);
    if (options->max_document_tokens)
        cut(&second, 0, 0, (size_t)options->max_document_tokens, INGLE_TRUNCATE_END);
    ok = ok && check_length(fixed + first.count + second.count, fixed, most, options, error);
    if (ok && fixed + first.count + second.count > most)
        cut_pair(&first, &second, most - fixed, options->truncation);
    ok = ok && token_list_add_all(&all, &frame->before, error) &&
         token_list_add_all(&all, &first, error) &&
         token_list_add_all(&all, &frame->between, error);
    size_t second_text =
        frame->has_types && !model->pairs.ignores_types ? all.count - frame->typed_between : 0;
    ok = ok && token_list_add_all(&all, &second, error) &&
         token_list_add_all(&all, &frame->after, error);
    free(first.ids);
    free(second.ids);
    return make_prompt(ok, all, second_text, error);
}

/* ---- A pair, in a template ------------------------------------------------------------------- */

static bool add_message(json_object *messages, const char *role, ingle_text text) {
    json_object *message = json_object_new_object();
    return json_append(messages, message) && json_put_string(message, "role", role) &&
           json_put(message, "content", json_object_new_string_len(text.text, (int)text.size));
}

static bool render_pair(const pair_format *format, const char *prompt, ingle_text query,
                        ingle_text document, buffer *text, buffer *origins, ingle_error *error) {
    json_object *variables = NULL;
    if (!json_parse(format->variables, strlen(format->variables), JSON_PYTHON, &variables, error))
        return false;
    for (struct lh_entry *entry = json_object_get_object(variables)->head; entry;
         entry = entry->next)
        template_mark(lh_entry_v(entry), TEXT_TRUSTED);
    json_object *messages = json_object_new_array();
    bool ok =
        (json_put(variables, "messages", messages) &&
         (!prompt || add_message(messages, "system", (ingle_text){prompt, strlen(prompt)})) &&
         add_message(messages, "query", query) && add_message(messages, "document", document)) ||
        error_memory(error);
    ok = ok && (template_render(format->tree, variables, text, origins, error) ||
                error_prefix(error, "the reranker's template"));
    json_object_put(variables);
    return ok;
}

static bool check_text(ingle_text text, ingle_error *error) {
    return (text.size <= TEMPLATE_MAX_TEXT_BYTES ||
            error_set(error, INGLE_ERROR_LIMIT, "it is longer than the limit of %s",
                      string_bytes(TEMPLATE_MAX_TEXT_BYTES).text)) &&
           (utf8_valid_size(text.text, text.size) == text.size ||
            error_set(error, INGLE_ERROR_ARGUMENT,
                      "the text is not valid UTF-8; convert it first"));
}

/* Shortens the text to about what its first tokens stand for. */
static bool keep_tokens(const tokenizer *vocabulary, ingle_text *text, size_t most,
                        ingle_error *error) {
    token_list tokens = {0};
    bool ok = encode_after(vocabulary, NULL, *text, false, &tokens, error);
    size_t size = 0;
    for (size_t i = 0, own; tokens.count > most && i < most; i++, size += own)
        tokenizer_bytes(vocabulary, tokens.ids[i], &own);
    if (tokens.count > most)
        text->size = utf8_valid_size(text->text, MIN(size, text->size));
    free(tokens.ids);
    return ok;
}

typedef struct byte_range {
    size_t start, end;
} byte_range;

/* The longest run of the user's text, and what lies from the first run to the last. */
static void find_user_text(const buffer *origins, byte_range *longest, byte_range *all) {
    *longest = *all = (byte_range){origins->size, origins->size};
    for (size_t start = 0, end = 0; start < origins->size; start = ++end) {
        while (end < origins->size && origins->data[end] == TEXT_USER)
            end++;
        if (end - start > longest->end - longest->start)
            *longest = (byte_range){start, end};
        if (end > start)
            *all = (byte_range){MIN(all->start, start), end};
    }
}

/* How many tokens come before a part of the text, and after it. */
static bool count_around(const tokenizer *vocabulary, const buffer *text, const buffer *origins,
                         byte_range part, size_t *head, size_t *tail, ingle_error *error) {
    const uint8_t *kinds = (const uint8_t *)origins->data;
    token_list tokens = {0};
    bool ok = tokenizer_encode(vocabulary, text->data, part.start, kinds, false, &tokens, error);
    *head = tokens.count;
    ok = ok && tokenizer_encode(vocabulary, text->data + part.end, text->size - part.end,
                                kinds + part.end, false, &tokens, error);
    *tail = tokens.count - *head;
    free(tokens.ids);
    return ok;
}

/* The longest text alone is cut, if that is enough. What the template writes before all the user's
 * text, and after it, never is. */
static ingle_prompt *write_pair(const ingle_model *model, const char *prompt, ingle_text query,
                                ingle_text document, const ingle_input_options *options,
                                ingle_error *error) {
    const tokenizer *vocabulary = model->rules.vocabulary;
    buffer text = {0}, origins = {0};
    token_list tokens = {0};
    size_t most = most_tokens(model, options), head = 0, tail = 0;
    bool ok = check_text(query, error) && check_text(document, error) &&
              (!prompt || check_text((ingle_text){prompt, strlen(prompt)}, error)) &&
              (!options->max_document_tokens ||
               keep_tokens(vocabulary, &document, (size_t)options->max_document_tokens, error)) &&
              render_pair(&model->pairs, prompt, query, document, &text, &origins, error) &&
              tokenizer_encode(vocabulary, buffer_string(&text), text.size,
                               (const uint8_t *)origins.data, false, &tokens, error);
    if (ok && tokens.count > most) {
        byte_range longest, all;
        find_user_text(&origins, &longest, &all);
        ok = count_around(vocabulary, &text, &origins, longest, &head, &tail, error) &&
             (head + tail < most ||
              count_around(vocabulary, &text, &origins, all, &head, &tail, error)) &&
             check_length(tokens.count, head + tail, most, options, error);
    }
    if (ok)
        cut(&tokens, head, tail, most, options->truncation);
    buffer_free(&text);
    buffer_free(&origins);
    return make_prompt(ok, tokens, 0, error);
}

ingle_prompt *ingle_pair_prompt(const ingle_model *model, ingle_text query, ingle_text document,
                                const ingle_input_options *options, ingle_error *error) {
    ingle_input_options given = options ? *options : (ingle_input_options){0};
    const char *prompt;
    if (!api_has_engine(model, error) ||
        !ingle_purpose_check(model->info.purpose, INGLE_PURPOSE_RERANK, NULL, error) ||
        !api_has_tokenizer(model, error) || !choose_prompt(model, &given, &prompt, error) ||
        !check_shared("query", query.size + (prompt ? strlen(prompt) : 0), error))
        return NULL;
    if (!prompt && model->rules.embedding_prompts.size)
        prompt = model->rules.embedding_prompts.data;
    query.text = query.size ? query.text : "";
    document.text = document.size ? document.text : "";
    return (model->pairs.tree ? write_pair : frame_pair)(model, prompt, query, document, &given,
                                                         error);
}
