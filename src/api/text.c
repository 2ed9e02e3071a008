/* Text and conversations to tokens, and back. */
#include "api/checks.h"
#include "api/model.h"
#include "base/memory.h"

#include <string.h>

/* Leaves an array in `tokens` even for no tokens, or on failure nothing. */
static bool encode(const ingle_model *model, const char *text, size_t size, const void *origins,
                   bool add_special, token_list *tokens, ingle_error *error) {
    if ((MEM_GROW(tokens->ids, tokens->capacity, 1) || error_memory(error)) &&
        tokenizer_encode(model->rules.vocabulary, text, size, origins, add_special, tokens, error))
        return true;
    free(tokens->ids);
    *tokens = (token_list){0};
    return false;
}

int32_t *ingle_tokenize(const ingle_model *model, const char *text, size_t size, unsigned flags,
                        size_t *count, ingle_error *error) {
    token_list tokens = {0};
    buffer origins = {0};
    /* The tokenizer refuses a longer text before it looks at the origins. */
    if (flags & INGLE_PLAIN_TEXT && size <= TOKENIZER_MAX_TEXT_BYTES &&
        buffer_extend(&origins, size))
        memset(origins.data, TEXT_USER, size);
    if (origins.failed ? error_memory(error) : api_has_tokenizer(model, error))
        encode(model, text, size, origins.data, flags & INGLE_ADD_SPECIAL, &tokens, error);
    buffer_free(&origins);
    *count = tokens.count;
    return tokens.ids;
}

char *ingle_detokenize(const ingle_model *model, const int32_t *tokens, size_t count,
                       unsigned flags, size_t *size, ingle_error *error) {
    const tokenizer *vocabulary = model->rules.vocabulary;
    if (!api_has_tokenizer(model, error) ||
        !check_tokens(tokens, count, MAX(model->info.vocab_size, tokenizer_size(vocabulary)),
                      error))
        return NULL;
    buffer text = {0};
    tokenizer_stream stream = tokenizer_stream_start(vocabulary, flags & INGLE_SKIP_SPECIAL, true);
    for (size_t i = 0; i < count; i++)
        tokenizer_stream_add(&stream, tokens[i], &text);
    tokenizer_stream_finish(&stream, &text);
    if (size)
        *size = text.size;
    char *taken = buffer_take(&text);
    if (!taken)
        (void)error_memory(error);
    return taken;
}

const char *ingle_token_bytes(const ingle_model *model, int32_t token, size_t *size) {
    *size = 0;
    return model->rules.vocabulary ? tokenizer_bytes(model->rules.vocabulary, token, size) : "";
}

bool ingle_token_is_control(const ingle_model *model, int32_t token) {
    return model->rules.vocabulary && tokenizer_is_special(model->rules.vocabulary, token);
}

bool ingle_token_ends(const ingle_model *model, int32_t token) {
    return request_token_ends(&model->rules, token);
}

static bool has_template(const ingle_model *model, ingle_error *error) {
    if (!error_pass(&model->template_fault, error))
        return false;
    return model->format ||
           error_set(error, INGLE_ERROR_TEMPLATE,
                     "the model has no chat template, so it may be a base model; give it a raw "
                     "prompt, or name a template with --chat-template");
}

/* What follows the last text of a user or a tool, or the last image, is the template's to write
 * otherwise next time. */
static bool count_stable(const ingle_model *model, const chat_prompt *rendered,
                         ingle_prompt *prompt, ingle_error *error) {
    size_t end = rendered->text.size;
    while (end > rendered->images_end && rendered->origins.data[end - 1] != TEXT_USER)
        end--;
    token_list rest = {0};
    if (end > 0 && !encode(model, rendered->text.data + end, rendered->text.size - end,
                           rendered->origins.data + end, false, &rest, error))
        return false;
    prompt->stable_count = end > 0 ? prompt->count - MIN(rest.count, prompt->count) : 0;
    free(rest.ids);
    return true;
}

static bool add_opening(const tokenizer *vocabulary, token_list *tokens, ingle_error *error) {
    int32_t opening = tokenizer_chat_opening(vocabulary);
    if (opening < 0 || (tokens->count && tokens->ids[0] == opening))
        return true;
    if (!MEM_GROW(tokens->ids, tokens->capacity, tokens->count + 1))
        return error_memory(error);
    memmove(tokens->ids + 1, tokens->ids, tokens->count++ * sizeof *tokens->ids);
    tokens->ids[0] = opening;
    return true;
}

static bool find_images(const ingle_model *model, const chat_prompt *rendered,
                        const token_list *tokens, ingle_prompt *prompt, ingle_error *error) {
    if (!rendered->image_count)
        return true;
    struct ingle_prompt_images *found = mem_array(1, sizeof *found);
    prompt->images = found;
    return found ? chat_find_spans(rendered, model->senses, tokens, found, error)
                 : error_memory(error);
}

/* As in transformers, the template alone decides on BOS, unless the tokenizer is a GGUF file's. */
static bool fill_prompt(const ingle_model *model, chat_prompt *rendered, ingle_prompt *prompt,
                        ingle_error *error) {
    token_list tokens = {0};
    if (!encode(model, buffer_string(&rendered->text), rendered->text.size, rendered->origins.data,
                false, &tokens, error))
        return false;
    bool ok = add_opening(model->rules.vocabulary, &tokens, error);
    *prompt = (ingle_prompt){.tokens = tokens.ids,
                             .count = tokens.count,
                             .text_size = rendered->text.size,
                             .is_chat = true,
                             .in_reasoning = rendered->in_reasoning,
                             .continues = rendered->continues};
    return ok && find_images(model, rendered, &tokens, prompt, error) &&
           count_stable(model, rendered, prompt, error) &&
           ((prompt->text = buffer_take(&rendered->text)) || error_memory(error));
}

ingle_prompt *ingle_apply_template(const ingle_model *model, const ingle_conversation *conversation,
                                   ingle_error *error) {
    chat_prompt rendered = {0};
    chat_senses eyes = {model->senses, model->rules.vocabulary, &model->senses_fault};
    ingle_prompt *prompt = mem_array(1, sizeof *prompt);
    bool ok = (prompt || error_memory(error)) && api_has_tokenizer(model, error) &&
              has_template(model, error) &&
              chat_render(model->format, conversation, eyes, &rendered, error) &&
              fill_prompt(model, &rendered, prompt, error) &&
              (!conversation->tools_json ||
               (prompt->tools_json = mem_string(conversation->tools_json)) || error_memory(error));
    chat_prompt_free(&rendered);
    if (ok)
        return prompt;
    ingle_prompt_free(prompt);
    return NULL;
}

void ingle_prompt_free(ingle_prompt *prompt) {
    if (!prompt)
        return;
    for (size_t i = 0; prompt->images && i < prompt->images->count; i++)
        media_release(prompt->images->spans[i].item);
    free(prompt->images ? prompt->images->spans : NULL);
    free((void *)prompt->images);
    free((void *)prompt->tokens);
    free((void *)prompt->text);
    free((void *)prompt->tools_json);
    free(prompt);
}
