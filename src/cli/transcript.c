#include "cli/transcript.h"

#include "base/memory.h"

#include <string.h>

void transcript_free(transcript *self) {
    transcript_clear(self);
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

size_t transcript_count(const transcript *self) {
    return json_length(self->messages);
}

bool transcript_add(transcript *self, json_object *message, ingle_error *error) {
    if (!self->messages)
        self->messages = json_object_new_array();
    return json_append(self->messages, message) || error_memory(error);
}

static json_object *make_message(const char *role, const char *text) {
    json_object *message = json_object_new_object();
    if (json_put_string(message, "role", role) && json_put_string(message, "content", text))
        return message;
    json_object_put(message);
    return NULL;
}

bool transcript_add_answer(transcript *self, const char *text, ingle_error *error) {
    return transcript_add(self, make_message("assistant", text), error);
}

json_object *transcript_take_last(transcript *self) {
    size_t last = transcript_count(self) - 1;
    json_object *message = json_object_get(json_object_array_get_idx(self->messages, last));
    json_object_array_del_idx(self->messages, last, 1);
    if (self->first >= last && last % 2 == 0) /* earlier turns may fit again */
        self->first = 0;
    return message;
}

void transcript_clear(transcript *self) {
    json_object_put(self->messages);
    self->messages = NULL;
    self->first = 0;
}

json_object *transcript_list(const transcript *self, size_t first) {
    json_object *list = json_object_new_array();
    bool ok = !self->system || json_append(list, make_message("system", self->system));
    for (size_t i = first; ok && i < transcript_count(self); i++)
        ok = json_append(list, json_object_get(json_object_array_get_idx(self->messages, i)));
    if (ok)
        return list;
    json_object_put(list);
    return NULL;
}

ingle_prompt *transcript_render(const transcript *self, const ingle_model *model, size_t first,
                                ingle_error *error) {
    json_object *list = transcript_list(self, first);
    ingle_conversation conversation = {
        .messages_json =
            list ? json_object_to_json_string_ext(list, JSON_C_TO_STRING_NOSLASHESCAPE) : NULL,
        .thinking = self->thinking};
    ingle_prompt *prompt = conversation.messages_json || error_memory(error)
                               ? ingle_apply_template(model, &conversation, error)
                               : NULL;
    json_object_put(list);
    return prompt;
}

ingle_prompt *transcript_fit(const transcript *self, const ingle_model *model,
                             int32_t answer_tokens, size_t *first, ingle_error *error) {
    size_t context = (size_t)ingle_model_describe(model)->context, tokens = 0;
    /* Halves the range of turns from which to begin, as a long conversation may have been loaded.
     */
    size_t oldest = self->first / 2, last = transcript_count(self) / 2, low = oldest,
           high = last + 1;
    ingle_prompt *best = NULL;
    for (size_t turn = oldest; low < high; turn = (low + high) / 2) {
        ingle_prompt *prompt = transcript_render(self, model, 2 * turn, error);
        if (!prompt) {
            ingle_prompt_free(best);
            return NULL;
        }
        /* Dropping a turn means reading all the later ones again. So when one must go, enough go
         * to free a quarter of the context window, which puts off the next time. */
        tokens = prompt->count + (size_t)answer_tokens;
        if (tokens < (turn > oldest && turn < last ? context - context / 4 : context)) {
            ingle_prompt_free(best);
            best = prompt;
            high = turn;
        } else {
            ingle_prompt_free(prompt);
            low = turn + 1;
        }
    }
    *first = 2 * high;
    if (!best)
        error_write(
            error, INGLE_ERROR_CONTEXT,
            "this message takes %zu tokens%s, which leaves no room in the context window of %zu; "
            "shorten it, or start with a larger --max-model-len",
            tokens, self->system ? " with the system prompt" : "", context);
    return best;
}

const char *transcript_text(const json_object *message) {
    json_object *parts = json_get(message, "content");
    const char *text = json_get_string(message, "content");
    for (size_t i = 0; !text && i < json_length(parts); i++)
        text = json_get_string(json_object_array_get_idx(parts, i), "text");
    return text ? text : "";
}
