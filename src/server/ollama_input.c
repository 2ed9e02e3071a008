/* What Ollama's requests share, and POST /api/chat as a conversation. */
#include "base/memory.h"
#include "server/conversation.h"
#include "server/inputs.h"
#include "server/ollama.h"

#include <ctype.h>
#include <math.h>
#include <string.h>
#include <strings.h>

enum { USUAL_REPEAT_LAST_N = 64, ANSWER_SHARE = 8 };

/* ---- keep_alive ------------------------------------------------------------------------------ */

/* As Go spells one, such as "1h30m". A number alone is seconds. */
static bool read_duration(const char *text, double *seconds) {
    static const struct {
        const char *name;
        double seconds;
    } units[] = {{"ns", 1e-9}, {"us", 1e-6}, {"µs", 1e-6}, {"ms", 1e-3},
                 {"s", 1},     {"m", 60},    {"h", 3600},  {"", 1}};
    double sign = *text == '-' ? -1 : 1;
    text += *text == '-' || *text == '+';
    *seconds = 0;
    do {
        char *end;
        double number = strtod(text, &end);
        if (end == text || end != text + strspn(text, "0123456789."))
            return false;
        size_t unit = 0;
        while (strncasecmp(end, units[unit].name, strlen(units[unit].name)) != 0)
            unit++;
        *seconds += sign * number * units[unit].seconds;
        text = end + strlen(units[unit].name);
    } while (*text);
    return true;
}

bool ollama_read_stay(job *self, json_object *body) {
    json_object *stay = json_get(body, "keep_alive");
    const char *text = json_get_string(body, "keep_alive");
    double seconds = json_is_number(stay) ? json_object_get_double(stay) : 0;
    if (stay && !json_is_number(stay) && !(text && read_duration(text, &seconds)))
        return failure_invalid(&self->problem, "keep_alive",
                               "must be a number of seconds, or a duration such as \"10m\" or "
                               "\"1h30m\"; a negative one is for ever");
    self->sets_stay = stay != NULL;
    self->stay_seconds = seconds < 0 ? INFINITY : seconds;
    return true;
}

/* ---- Options --------------------------------------------------------------------------------- */

static size_t context_of(const job *self) {
    return (size_t)served_model_context(self->served);
}

/* It takes `num_ctx` out of the options, as other protocols refuse one that is too small. */
bool ollama_read_model(job *self, json_object *body, size_t *window) {
    failure *problem = &self->problem;
    ollama_state *state = self->state = arena_array(&self->memory, 1, sizeof *state);
    const char *name = json_get_string(body, "model");
    json_object *options = NULL;
    int32_t wanted = 0;
    if (!(state || failure_memory(problem)) ||
        !field_typed(body, "options", json_type_object, &options, problem))
        return false;
    if (!field_integer(options, "num_ctx", -1, INT32_MAX, &wanted, problem))
        return failure_within(problem, "options");
    if (options)
        json_object_object_del(options, "num_ctx");
    *window = wanted > 0 ? MIN((size_t)wanted, context_of(self)) : context_of(self);
    state->is_chat = self->protocol == &ollama_chat_protocol;
    bool is_echoed = name && *name && strlen(name) <= INGLE_MAX_LORA_NAME_BYTES;
    return job_keep(self, is_echoed ? name : job_model_name(self), &state->model);
}

bool ollama_read_answer(job *self, json_object *body, size_t *window) {
    static const unsupported_field unsupported[] = {{"_debug_render_only", "false"}, {0}};
    ingle_request_options *options = &self->options;
    failure *problem = &self->problem;
    self->stream = true;
    if (!options->repeat_last_n)
        options->repeat_last_n = USUAL_REPEAT_LAST_N;
    if (!ollama_read_model(self, body, window) || !fields_refuse(body, unsupported, problem) ||
        !field_switch(body, "logprobs", &options->logprobs, problem) ||
        !field_integer(body, "top_logprobs", 0, INGLE_MAX_TOP_LOGPROBS, &options->top_logprobs,
                       problem))
        return false;
    options->top_logprobs *= options->logprobs;
    json_object_object_del(body, "logprobs");
    return inputs_read_answer(self, body, "stop");
}

/* ---- Messages -------------------------------------------------------------------------------- */

static bool add_images(json_object *parts, json_object *images, failure *problem) {
    for (size_t i = 0; i < json_length(images); i++) {
        json_object *image = json_object_array_get_idx(images, i);
        if (!json_object_is_type(image, json_type_string))
            return failure_invalid(problem, "images", "must hold strings of base64");
        json_object *part = media_part_of_file(image);
        conversation_trace(part, image);
        if (!json_append(parts, part))
            return failure_memory(problem);
    }
    return true;
}

static bool add_text(json_object *parts, json_object *text) {
    json_object *part = json_object_new_object();
    return json_append(parts, part) && json_put_string(part, "type", "text") &&
           json_put(part, "text", json_object_get(text));
}

bool ollama_add_message(job *self, json_object *messages, const char *role, json_object *source,
                        const char *text_name) {
    failure *problem = &self->problem;
    json_object *text = NULL, *images = NULL;
    if (!field_typed(source, text_name, json_type_string, &text, problem) ||
        (strcmp(text_name, "system") != 0 &&
         !field_typed(source, "images", json_type_array, &images, problem)))
        return false;
    json_object *message = json_object_new_object();
    if (!json_append(messages, message) || !json_put_string(message, "role", role) ||
        !json_put(message, "content",
                  json_length(images) ? json_object_new_array()
                  : text              ? json_object_get(text)
                                      : json_object_new_string("")))
        return failure_memory(problem);
    json_object *parts = json_get(message, "content");
    return !json_length(images) || (add_images(parts, images, problem) &&
                                    (!json_object_get_string_len(text) || add_text(parts, text) ||
                                     failure_memory(problem)));
}

static bool read_message(job *self, json_object *messages, json_object *source) {
    static const struct {
        const char *theirs, *ours;
        json_type type;
    } members[] = {{"thinking", "reasoning_content", json_type_string},
                   {"tool_calls", "tool_calls", json_type_array},
                   {"tool_name", "name", json_type_string},
                   {"tool_call_id", "tool_call_id", json_type_string}};
    failure *problem = &self->problem;
    json_object *given;
    char role[32] = "";
    if (!fields_fold_case(source, problem) || !field_text(source, "role", &given, problem))
        return false;
    for (size_t i = 0; i + 1 < sizeof role && json_object_get_string(given)[i]; i++) {
        unsigned char letter = (unsigned char)json_object_get_string(given)[i];
        role[i] = (char)(letter < 0x80 ? tolower(letter) : '?');
    }
    if (!ollama_add_message(self, messages, role, source, "content"))
        return false;
    json_object *message = json_object_array_get_idx(messages, json_length(messages) - 1);
    for (size_t i = 0; i < COUNT_OF(members); i++) {
        json_object *value = NULL;
        if (!field_typed(source, members[i].theirs, members[i].type, &value, problem))
            return false;
        if ((json_length(value) || json_object_get_string_len(value)) &&
            !json_put(message, members[i].ours, json_object_get(value)))
            return failure_memory(problem);
    }
    return true;
}

static bool read_messages(job *self, conversation *talk, json_object *messages) {
    if (!(talk->messages = json_object_new_array()))
        return failure_memory(&self->problem);
    for (size_t i = 0; i < json_length(messages); i++)
        if (!read_message(self, talk->messages, json_object_array_get_idx(messages, i)))
            return failure_within(&self->problem, "messages[%zu]", i);
    json_object *last = json_object_array_get_idx(talk->messages, json_length(messages) - 1);
    talk->settings.continue_final_message =
        field_equals(last, "role", "assistant") && !json_get(last, "tool_calls");
    return true;
}

/* ---- Leaving out the oldest turns ------------------------------------------------------------ */

static bool has_role(json_object *messages, size_t index, const char *role) {
    return field_equals(json_object_array_get_idx(messages, index), "role", role);
}

/* The place of the user's last message; past the end if there is none. */
static size_t find_question(json_object *messages) {
    size_t question = SIZE_MAX;
    for (size_t i = 0; i < json_length(messages); i++)
        question = has_role(messages, i, "user") ? i : question;
    return question;
}

/* An agent may fill the context after a single question, so there each later round of calls is a
 * turn too. */
static bool begins_turn(json_object *messages, size_t index, size_t question) {
    if (index <= question)
        return has_role(messages, index, "user");
    return json_get(json_object_array_get_idx(messages, index), "tool_calls") &&
           has_role(messages, index - 1, "tool");
}

/* Renders it from the turn of that number on, with the question and the system's messages. */
static ingle_prompt *render_from(job *self, conversation talk, size_t first_turn) {
    json_object *all = talk.messages;
    size_t question = find_question(all);
    bool ok = (talk.messages = json_object_new_array()) != NULL;
    for (size_t i = 0, turns = 0; ok && i < json_length(all); i++) {
        turns += begins_turn(all, i, question);
        if (turns > first_turn || i == question || has_role(all, i, "system"))
            ok = json_append(talk.messages, json_object_get(json_object_array_get_idx(all, i)));
    }
    ingle_prompt *prompt =
        ok || failure_memory(&self->problem) ? conversation_render(&talk, self) : NULL;
    json_object_put(talk.messages);
    return prompt;
}

/* Keeps as many turns as fit in `most` tokens, and the last in any case. */
static ingle_prompt *render_within(job *self, const conversation *talk, size_t most) {
    ingle_prompt *best = conversation_render(talk, self);
    size_t turns = 0, question = find_question(talk->messages);
    for (size_t i = 0; i < json_length(talk->messages); i++)
        turns += begins_turn(talk->messages, i, question);
    if (!best || best->count <= most || turns < 2)
        return best;
    for (size_t low = 1, high = turns; best && low < high && !self->is_cancelled;) {
        size_t middle = low + (high - low) / 2;
        ingle_prompt *trial = render_from(self, *talk, middle);
        bool fits = trial && trial->count <= most;
        bool is_better = !trial || fits || best->count > most;
        ingle_prompt_free(is_better ? best : trial);
        best = is_better ? trial : best;
        high = fits ? middle : high;
        low = fits ? low : middle + 1;
    }
    return best;
}

/* Ollama makes room as an answer grows. Here it has to be left beforehand. */
static bool ask(job *self, const conversation *talk, size_t window, bool truncates) {
    size_t room = context_of(self) / ANSWER_SHARE;
    if (self->options.max_tokens > 0)
        room = MIN(room, (size_t)self->options.max_tokens);
    size_t most = truncates ? MIN(window, context_of(self) - room) : SIZE_MAX;
    return conversation_ask_rendered(talk, self, render_within(self, talk, most)) &&
           (truncates || self->prompts->count <= window ||
            failure_field(&self->problem, "context_length_exceeded", "messages",
                          "have %zu tokens, and num_ctx is %zu", self->prompts->count, window));
}

bool ollama_read_chat(job *self, json_object *body) {
    failure *problem = &self->problem;
    conversation talk = {.field = "messages"};
    json_object *messages = NULL, *tools = NULL;
    bool truncates = true;
    size_t window;
    if (!ollama_read_answer(self, body, &window) ||
        !field_typed(body, "messages", json_type_array, &messages, problem) ||
        !field_typed(body, "tools", json_type_array, &tools, problem) ||
        !field_switch(body, "truncate", &truncates, problem))
        return false;
    if (!json_length(messages)) {
        ollama_write_moved(self, ((const ollama_state *)self->state)->model, "load");
        return true;
    }
    talk.tools = json_length(tools) ? json_object_get(tools) : NULL;
    bool ok = conversation_read_thinking(&talk, self, body) &&
              read_messages(self, &talk, messages) && ask(self, &talk, window, truncates);
    conversation_free(&talk);
    return ok;
}
