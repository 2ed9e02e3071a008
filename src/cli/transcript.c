#include "cli/transcript.h"

#include "base/error.h"
#include "base/memory.h"

#include <string.h>

void transcript_free(transcript *self) {
    transcript_remove(self, 0, self->count);
    free(self->messages);
    free(self->system);
}

bool transcript_set_system(transcript *self, const char *text, ingle_error *error) {
    char *copy = text ? mem_string(text) : NULL;
    if (text && !copy)
        return error_memory(error);
    free(self->system);
    self->system = copy;
    return true;
}

bool transcript_add(transcript *self, const char *text, ingle_error *error) {
    char *copy =
        MEM_GROW(self->messages, self->capacity, self->count + 1) ? mem_string(text) : NULL;
    if (!copy)
        return error_memory(error);
    self->messages[self->count] = (ingle_message){self->count % 2 ? "assistant" : "user", copy};
    self->count++;
    return true;
}

void transcript_remove(transcript *self, size_t first, size_t count) {
    for (size_t i = first; i < first + count; i++)
        free((char *)self->messages[i].content);
    self->count -= count;
    for (size_t i = first; i < self->count; i++)
        self->messages[i] = self->messages[i + count];
}

static ingle_prompt *render_from(const transcript *self, const ingle_model *model, size_t first,
                                 ingle_error *error) {
    size_t kept = self->count - first;
    ingle_message *messages = mem_array(kept + 1, sizeof *messages);
    if (!messages) {
        error_memory(error);
        return NULL;
    }
    messages[0] = (ingle_message){"system", self->system};
    memcpy(messages + 1, self->messages + first, kept * sizeof *messages);
    ingle_conversation conversation = {.messages = self->system ? messages : messages + 1,
                                       .message_count = self->system ? kept + 1 : kept,
                                       .thinking = self->thinking};
    ingle_prompt *prompt = ingle_apply_template(model, &conversation, error);
    free(messages);
    return prompt;
}

ingle_prompt *transcript_fit(const transcript *self, const ingle_model *model,
                             int32_t answer_tokens, size_t *left_out, ingle_error *error) {
    size_t context = (size_t)ingle_model_describe(model)->context, tokens = 0;
    for (*left_out = 0; *left_out < self->count; *left_out += 2) {
        ingle_prompt *prompt = render_from(self, model, *left_out, error);
        if (!prompt)
            return NULL;
        /* Dropping a turn means reading all the later ones again. So when one must go, enough go
         * to free a quarter of the context window, which puts off the next time. */
        bool has_choice = *left_out > 0 && *left_out + 1 < self->count;
        tokens = prompt->count + (size_t)answer_tokens;
        if (tokens < (has_choice ? context - context / 4 : context))
            return prompt;
        ingle_prompt_free(prompt);
    }
    error_write(
        error, INGLE_ERROR_CONTEXT,
        "this message takes %zu tokens%s, which leaves no room in the context window of %zu; "
        "shorten it, or start with a larger --max-model-len",
        tokens, self->system ? " with the system prompt" : "", context);
    return NULL;
}
