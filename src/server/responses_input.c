/* A request to OpenAI's Responses, as a conversation. */
#include "base/memory.h"
#include "server/responses.h"

#include <string.h>

/* ---- Messages -------------------------------------------------------------------------------- */

/* Codex labels its model's words to another agent so, though only OpenAI's models seal them. */
static void read_sealed(history *past, json_object *part) {
    const char *text = json_get_string(part, "encrypted_content");
    if (text && !string_starts_with(text, "gAAAA")) /* as a Fernet token does */
        history_string(past, json_get(part, "encrypted_content"));
    else
        history_gap(past);
}

/* An `input_image` or a `computer_screenshot`; some clients wrap the URL, as for chat. */
static bool read_image(response_reader *self, json_object *part) {
    json_object *url = json_get(json_get(part, "image_url"), "url");
    if (!json_object_is_type(url, json_type_string) &&
        !field_text(part, "image_url", &url, &self->work->problem))
        return false;
    history_part(&self->past, media_part_of_url(url), part);
    return true;
}

/* As chat has it, or with its fields in the part itself. */
static bool read_audio(response_reader *self, json_object *part) {
    json_object *data = json_get(json_get(part, "input_audio"), "data");
    data = data ? data : json_get(json_get(part, "audio_url"), "url");
    data = data ? data : json_get(part, "audio_url");
    data = data ? data : json_get(part, "data");
    if (!json_object_is_type(data, json_type_string))
        return failure_invalid(&self->work->problem, "input_audio.data",
                               "must be a string of base64");
    history_part(&self->past, media_part_of_audio(data), part);
    return true;
}

static bool read_part(response_reader *self, json_object *part) {
    static const char *const payloads[] = {"image_url", "audio_url", "input_audio", "file_data"};
    failure *problem = &self->work->problem;
    json_object *field, *text;
    if (!field_text(part, "type", &field, problem))
        return false;
    const char *type = json_object_get_string(field);
    bool is_refusal = strcmp(type, "refusal") == 0;
    if (strcmp(type, "encrypted_content") == 0) {
        read_sealed(&self->past, part);
        return true;
    }
    if (history_takes_images(&self->past) && json_get(part, "image_url"))
        return read_image(self, part);
    if ((strcmp(type, "input_audio") == 0 || strcmp(type, "audio_url") == 0) &&
        (self->past.hears_audio || self->past.in_question))
        return read_audio(self, part);
    if (!is_refusal && !string_ends_with(type, "text")) {
        for (size_t i = 0; i < COUNT_OF(payloads); i++)
            json_object_object_del(part, payloads[i]);
        return history_media(&self->past, type, problem);
    }
    if (!field_text(part, is_refusal ? "refusal" : "text", &text, problem))
        return false;
    history_string(&self->past, text);
    return true;
}

static bool read_content(response_reader *self, json_object *item, const char *name) {
    failure *problem = &self->work->problem;
    json_object *content = json_get(item, name);
    if (json_object_is_type(content, json_type_string))
        history_string(&self->past, content);
    else if (!json_object_is_type(content, json_type_array))
        return failure_invalid(problem, name, "must be a string or an array of parts");
    for (size_t i = 0; i < json_length(content); i++)
        if (!read_part(self, json_object_array_get_idx(content, i)))
            return failure_within(problem, "%s[%zu]", name, i);
    return true;
}

static bool read_message(response_reader *self, json_object *item) {
    static const char *const roles[] = {"user", "assistant", "system", "developer", NULL};
    int role = 0;
    if (!field_required(item, "role", &self->work->problem) ||
        !field_word(item, "role", roles, &role, &self->work->problem))
        return false;
    history_turn(&self->past, roles[role]);
    return read_content(self, item, "content");
}

static bool read_agent_message(response_reader *self, json_object *item) {
    const char *author = json_get_string(item, "author");
    const char *recipient = json_get_string(item, "recipient");
    history_turn(&self->past, "user");
    history_line(&self->past, "Message from %s to %s:", author ? author : "an agent",
                 recipient ? recipient : "you");
    return read_content(self, item, "content");
}

/* Clients keep one or another of the three places where an item may have it. */
static bool read_reasoning(response_reader *self, json_object *item) {
    json_object *sealed = json_get(item, "encrypted_content");
    const char *plain = json_get_string(item, "encrypted_content");
    const char *name = json_length(json_get(item, "content")) ? "content" : "summary";
    size_t mark = strlen(RESPONSES_PLAIN_MARK);
    if (plain && string_starts_with(plain, RESPONSES_PLAIN_MARK)) {
        history_reasoning(&self->past, plain + mark,
                          (size_t)json_object_get_string_len(sealed) - mark);
        return true;
    }
    for (size_t i = 0; i < json_length(json_get(item, name)); i++) {
        json_object *part = json_object_array_get_idx(json_get(item, name), i), *text;
        if (!field_text(part, "text", &text, &self->work->problem))
            return failure_within(&self->work->problem, "%s[%zu]", name, i);
        history_reasoning(&self->past, json_object_get_string(text),
                          (size_t)json_object_get_string_len(text));
    }
    return true;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static bool read_call(response_reader *self, json_object *item) {
    failure *problem = &self->work->problem;
    json_object *id, *text;
    const char *name;
    if (!field_text(item, "call_id", &id, problem) || !responses_read_name(self, item, &name))
        return false;
    if (field_equals(item, "type", "function_call")) {
        history_call(&self->past, id, name, json_get(item, "arguments"));
        return true;
    }
    if (!field_text(item, "input", &text, problem))
        return false;
    json_object *arguments = json_object_new_object();
    history_put(&self->past, arguments, "input", json_object_get(text));
    history_call(&self->past, id, name, arguments);
    json_object_put(arguments);
    return true;
}

/* NULL unless it is a string that is not empty. */
static json_object *id_of(json_object *item, const char *name) {
    return json_object_get_string_len(json_get(item, name)) ? json_get(item, name) : NULL;
}

static bool read_result(response_reader *self, json_object *item) {
    json_object *output = json_get(item, "output");
    const char *name = NULL;
    if (json_get(item, "name") && !responses_read_name(self, item, &name))
        return false;
    if (output && !json_object_is_type(output, json_type_string) &&
        !json_object_is_type(output, json_type_array)) {
        history_foreign_result(&self->past, id_of(item, "call_id"), item);
        return true;
    }
    history_result(&self->past, id_of(item, "call_id"), name);
    return !output || read_content(self, item, "output");
}

static bool read_search(response_reader *self, json_object *item) {
    history_call(&self->past, id_of(item, "call_id"), RESPONSES_SEARCH,
                 json_get(item, "arguments"));
    return true;
}

static bool read_found(response_reader *self, json_object *item) {
    history *past = &self->past;
    const response_tool *before = self->tools;
    history_result(past, id_of(item, "call_id"), RESPONSES_SEARCH);
    if (!responses_read_tools(self, item, past->turn.role))
        return false;
    if (self->tools == before)
        history_line(past, "No tools were found.");
    return true;
}

static bool read_foreign_call(response_reader *self, json_object *item) {
    const char *type = json_get_string(item, "type"), *name = json_get_string(item, "name");
    name = name ? name : json_get_string(item, "action");
    if (!name || field_equals(item, "type", "image_generation_call")) {
        size_t size = strlen(type) - (string_ends_with(type, "_call") ? strlen("_call") : 0);
        if (!(name = arena_string(&self->work->memory, type, size)))
            return failure_memory(&self->work->problem);
    }
    history_foreign_call(&self->past, name, item);
    return true;
}

static bool read_foreign_result(response_reader *self, json_object *item) {
    json_object *id = id_of(item, id_of(item, "call_id") ? "call_id" : "id");
    json_object *output = json_get(item, "output");
    if (self->past.sees_images && json_get(output, "image_url")) {
        history_result(&self->past, id, NULL);
        return read_image(self, output) || failure_within(&self->work->problem, "output");
    }
    history_foreign_result(&self->past, id, item);
    return true;
}

/* ---- Other items ----------------------------------------------------------------------------- */

static bool read_more_tools(response_reader *self, json_object *item) {
    return responses_read_tools(self, item, self->has_begun ? "system" : NULL);
}

static bool read_update(response_reader *self, json_object *item) {
    failure *problem = &self->work->problem;
    if (json_get(item, "text"))
        self->text = json_get(item, "text");
    return (conversation_read_effort(self->past.talk, self->work, json_get(item, "reasoning"),
                                     "effort") ||
            failure_within(problem, "reasoning")) &&
           (responses_change_tools(self, json_get(item, "tools")) ||
            failure_within(problem, "tools"));
}

static bool read_compaction(response_reader *self, json_object *item) {
    (void)item;
    history_turn(&self->past, "user");
    history_line(&self->past, "[Part of the conversation is left out here: its summary is in a "
                              "form that you cannot read.]");
    return true;
}

static bool read_notice(response_reader *self, json_object *item) {
    history_foreign(&self->past, "system", item);
    return true;
}

typedef struct item_kind {
    const char *type;                                       /* after a '*', its end */
    bool (*read)(response_reader *self, json_object *item); /* NULL skips it */
    bool is_only_history; /* as the last item, it would ask for what we cannot do */
} item_kind;

static const item_kind *kind_of(const char *type) {
    static const item_kind kinds[] = {
        {"message", read_message},
        {"agent_message", read_agent_message},
        {"reasoning", read_reasoning},
        {"function_call", read_call},
        {"custom_tool_call", read_call},
        {"function_call_output", read_result},
        {"custom_tool_call_output", read_result},
        {"tool_search_call", read_search},
        {"tool_search_output", read_found},
        {"additional_tools", read_more_tools},
        {"configuration_update", read_update},
        {"current_time_reminder", read_notice},
        {"reasoning_deadline", read_notice},
        {"mcp_approval_request", read_notice},
        {"mcp_approval_response", read_notice},
        {"mcp_list_tools"},
        {"compaction_trigger", NULL, true},
        {"compaction_summary", read_compaction, true},
        {"*compaction", read_compaction, true},
        {"program", read_foreign_call},
        {"*_call", read_foreign_call},
        {"*_output", read_foreign_result},
        {"*", read_notice, true},
    };
    const item_kind *kind = kinds;
    while (*kind->type == '*' ? !string_ends_with(type, kind->type + 1)
                              : strcmp(type, kind->type) != 0)
        kind++;
    return kind;
}

static bool read_item(response_reader *self, json_object *item, bool is_last) {
    failure *problem = &self->work->problem;
    json_object *field = NULL;
    if (!field_typed(item, "type", json_type_string, &field, problem))
        return false;
    const char *type = field ? json_object_get_string(field) : "message";
    const item_kind *kind = kind_of(type);
    if (is_last && kind->is_only_history)
        return failure_invalid(problem, "type",
                               "is \"%.64s\", which is not supported as the last item", type);
    return !kind->read || kind->read(self, item);
}

/* ---- The conversation ------------------------------------------------------------------------ */

static bool is_from_model(json_object *item) {
    const char *type = json_get_string(item, "type");
    return field_equals(item, "role", "assistant") || (type && string_ends_with(type, "_call"));
}

/* The user's newest message, or NULL if the model has answered it. */
static json_object *find_question(json_object *items) {
    for (size_t i = json_length(items); i-- > 0;) {
        json_object *item = json_object_array_get_idx(items, i);
        if (field_equals(item, "role", "user"))
            return item;
        if (is_from_model(item))
            break;
    }
    return NULL;
}

static bool read_items(response_reader *self, json_object *body, json_object *items, size_t own) {
    failure *problem = &self->work->problem;
    json_object *instructions = NULL, *question = find_question(items);
    if (!field_typed(body, "instructions", json_type_string, &instructions, problem))
        return false;
    if (json_object_get_string_len(instructions)) {
        history_turn(&self->past, "system");
        history_string(&self->past, instructions);
    }
    for (size_t i = 0; i < json_length(items); i++) {
        json_object *item = json_object_array_get_idx(items, i);
        self->past.in_question = item == question;
        self->has_begun |= is_from_model(item);
        if (!read_item(self, item, i + 1 == json_length(items)))
            return i < own ? failure_within(problem, "previous_response_id")
                           : failure_within(problem, "input[%zu]", i - own);
    }
    return true;
}

bool responses_read_conversation(response_reader *self, conversation *talk, json_object *body,
                                 json_object *items, size_t own) {
    job *work = self->work;
    self->past = history_open(talk, work, "input");
    bool ok = conversation_read_thinking(talk, work, body) &&
              responses_read_tools(self, body, NULL) && read_items(self, body, items, own);
    return history_close(&self->past, &work->problem) && ok &&
           responses_rename_choice(self, json_get(body, "tool_choice")) &&
           conversation_read_choice(talk, work, body);
}
