#include "server/conversation.h"

#include "base/memory.h"
#include "server/custom_tools.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

void conversation_free(conversation *self) {
    json_object_put(self->messages);
    json_object_put(self->tools);
    json_object_put(self->variables);
    json_object_put(self->allowed);
    json_object_put(self->listed);
    buffer_free(&self->custom_names);
}

static bool share(json_object *body, const char *name, json_type type, json_object **value,
                  failure *problem) {
    bool ok = field_typed(body, name, type, value, problem);
    json_object_get(*value);
    return ok;
}

bool conversation_refuse_state(json_object *body, failure *problem) {
    static const unsupported_field refused[] = {
        {"thread"}, {"conversation"}, {"cached_content"}, {"chat_template"}, {"documents"}, {0}};
    return fields_refuse(body, refused, problem);
}

/* ---- Thinking -------------------------------------------------------------------------------- */

bool conversation_read_effort(conversation *self, job *work, json_object *object,
                              const char *name) {
    static const char *const efforts[][2] = {
        {"none", "none"},     {"minimal", "minimal"}, {"low", "low"}, {"medium", "medium"},
        {"high", "high"},     {"xhigh", "xhigh"},     {"max", "max"}, {"off", "none"},
        {"disabled", "none"}, {"ultra", "max"}};
    json_object *effort = NULL;
    if (!field_typed(object, name, json_type_string, &effort, &work->problem))
        return false;
    if (!effort)
        return true;
    self->settings.reasoning_effort = NULL;
    for (size_t i = 0; i < COUNT_OF(efforts); i++)
        if (strcasecmp(json_object_get_string(effort), efforts[i][0]) == 0)
            self->settings.reasoning_effort = efforts[i][1];
    return true;
}

/* To other servers, 0 means no thinking and -1 no limit. */
static bool read_budget(conversation *self, job *work, json_object *object, const char *name) {
    int32_t budget = -1;
    if (!field_integer(object, name, -1, INT32_MAX, &budget, &work->problem))
        return false;
    if (budget == 0)
        self->settings.thinking = INGLE_THINKING_OFF;
    if (budget > 0)
        work->options.thinking_budget = budget;
    return true;
}

static bool read_switch(conversation *self, job *work, json_object *object, const char *name) {
    bool thinks = false;
    if (!field_switch(object, name, &thinks, &work->problem))
        return false;
    if (json_get(object, name))
        self->settings.thinking = thinks ? INGLE_THINKING_ON : INGLE_THINKING_OFF;
    return true;
}

static bool read_thinking_object(conversation *self, job *work, json_object *thinking) {
    static const char *const types[] = {"disabled", "enabled", "adaptive", "between_tools", NULL};
    int type = 0;
    if (!field_required(thinking, "type", &work->problem) ||
        !field_word(thinking, "type", types, &type, &work->problem))
        return false;
    self->settings.thinking = type ? INGLE_THINKING_ON : INGLE_THINKING_OFF;
    return read_budget(self, work, thinking, "budget_tokens");
}

static bool read_reasoning_object(conversation *self, job *work, json_object *reasoning) {
    return read_switch(self, work, reasoning, "enabled") &&
           conversation_read_effort(self, work, reasoning, "effort") &&
           read_budget(self, work, reasoning, "max_tokens");
}

bool conversation_read_thinking(conversation *self, job *work, json_object *body) {
    failure *problem = &work->problem;
    json_object *thinking = NULL, *reasoning = NULL;
    return share(body, "chat_template_kwargs", json_type_object, &self->variables, problem) &&
           read_switch(self, work, body, "enable_thinking") &&
           field_typed(body, "thinking", json_type_object, &thinking, problem) &&
           (!thinking || read_thinking_object(self, work, thinking) ||
            failure_within(problem, "thinking")) &&
           field_typed(body, "reasoning", json_type_object, &reasoning, problem) &&
           (read_reasoning_object(self, work, reasoning) || failure_within(problem, "reasoning")) &&
           conversation_read_effort(self, work, body, "reasoning_effort") &&
           read_budget(self, work, body, "thinking_budget") &&
           read_budget(self, work, body, "thinking_token_budget");
}

/* ---- A chat request -------------------------------------------------------------------------- */

/* Gives each custom tool the form of a function, and notes its name. */
static bool read_custom_tools(conversation *self, failure *problem) {
    for (size_t i = 0; i < json_length(self->tools); i++) {
        json_object *tool = json_object_array_get_idx(self->tools, i), *name;
        json_object *custom = json_get(tool, "custom");
        if (!field_equals(tool, "type", "custom") || json_get(tool, "function"))
            continue;
        if (!field_text(custom, "name", &name, problem))
            return failure_within(problem, "tools[%zu].custom", i);
        if (!json_put(custom, "parameters", custom_tool_parameters(custom)) ||
            !json_put_string(tool, "type", "function") ||
            !json_put(tool, "function", json_object_get(custom)))
            return failure_memory(problem);
        json_object_object_del(custom, "format");
        json_object_object_del(tool, "custom");
        buffer_add(&self->custom_names, json_object_get_string(name),
                   strlen(json_object_get_string(name)) + 1);
    }
    return !self->custom_names.failed || failure_memory(problem);
}

bool conversation_read_chat(conversation *self, job *work, json_object *body) {
    static const unsupported_field refused[] = {{"previous_response_id"}, {"functions"}, {0}};
    failure *problem = &work->problem;
    bool opens_turn = true;
    self->field = "messages";
    bool ok = conversation_refuse_state(body, problem) && fields_refuse(body, refused, problem) &&
              field_required(body, "messages", problem) &&
              share(body, "messages", json_type_array, &self->messages, problem) &&
              share(body, "tools", json_type_array, &self->tools, problem) &&
              read_custom_tools(self, problem) && conversation_read_thinking(self, work, body) &&
              field_switch(body, "add_generation_prompt", &opens_turn, problem) &&
              field_switch(body, "continue_final_message", &self->settings.continue_final_message,
                           problem) &&
              conversation_read_choice(self, work, body);
    self->settings.no_generation_prompt = !opens_turn;
    return ok;
}

/* ---- The choice of tools --------------------------------------------------------------------- */

/* Of a tool or of a reference to one, with or without the wrapping of a chat request. */
static const char *name_of(const json_object *tool) {
    json_object *function = json_get(tool, json_get(tool, "custom") ? "custom" : "function");
    return json_get_string(function ? function : tool, "name");
}

static bool refuse_stranger(const char *name, failure *problem) {
    return failure_invalid(problem, "tool_choice", "names \"%.100s\", which is not among the tools",
                           name);
}

/* A reference without a name is to a hosted tool, which the model is not shown anyway. */
static bool allow_tools(conversation *self, json_object *references, json_object *by_name,
                        failure *problem) {
    bool ok = (self->allowed = json_object_new_array()) != NULL;
    for (size_t i = 0; ok && i < json_length(self->tools); i++) {
        json_object *tool = json_object_array_get_idx(self->tools, i);
        ok = !name_of(tool) || json_put(by_name, name_of(tool), json_object_get(tool));
    }
    for (size_t i = 0; ok && i < json_length(references); i++) {
        const char *name = name_of(json_object_array_get_idx(references, i));
        if (name && !json_object_object_get_ex(by_name, name, NULL))
            return refuse_stranger(name, problem);
        if (name && json_get(by_name, name)) /* and null from then on, so that it comes once */
            ok = json_append(self->allowed, json_object_get(json_get(by_name, name))) &&
                 json_object_object_add(by_name, name, NULL) == 0;
    }
    return ok || failure_memory(problem);
}

static bool read_allowed(conversation *self, json_object *choice, failure *problem) {
    static const char *const modes[] = {"auto", "required", NULL};
    json_object *inner = json_get(choice, "allowed_tools"), *references = NULL;
    int mode = 0;
    choice = inner ? inner : choice;
    if (!field_word(choice, "mode", modes, &mode, problem) ||
        !field_required(choice, "tools", problem) ||
        !field_typed(choice, "tools", json_type_array, &references, problem))
        return failure_within(problem, "tool_choice%s", inner ? ".allowed_tools" : "");
    self->mode = mode ? TOOLS_REQUIRED : TOOLS_AUTO;
    json_object *by_name = json_object_new_object();
    bool ok = allow_tools(self, references, by_name, problem);
    json_object_put(by_name);
    return ok;
}

bool conversation_read_choice(conversation *self, job *work, json_object *body) {
    static const char *const modes[] = {"auto", "none", "required", NULL};
    failure *problem = &work->problem;
    json_object *choice = json_get(body, "tool_choice");
    bool is_parallel = true;
    if (!field_switch(body, "parallel_tool_calls", &is_parallel, problem))
        return false;
    self->one_call = !is_parallel;
    if (!json_object_is_type(choice, json_type_object)) {
        int mode = TOOLS_AUTO;
        bool ok = field_word(body, "tool_choice", modes, &mode, problem);
        self->mode = (tool_mode)mode;
        return ok;
    }
    if (field_equals(choice, "type", "allowed_tools"))
        return read_allowed(self, choice, problem);
    self->mode = TOOLS_REQUIRED;
    self->called_tool = name_of(choice);
    return (self->called_tool && !field_equals(choice, "type", "mcp")) ||
           failure_invalid(problem, "tool_choice", "must name a function, or list allowed_tools");
}

static json_object *callable_tools(const conversation *self) {
    return self->allowed ? self->allowed : self->tools;
}

static bool check_choice(const conversation *self, failure *problem) {
    json_object *tools = callable_tools(self);
    if (!self->called_tool)
        return self->mode != TOOLS_REQUIRED || json_length(tools) ||
               failure_invalid(problem, "tool_choice", "asks for a call, but there is no tool");
    for (size_t i = 0; i < json_length(tools); i++) {
        const char *name = name_of(json_object_array_get_idx(tools, i));
        if (name && strcmp(name, self->called_tool) == 0)
            return true;
    }
    return refuse_stranger(self->called_tool, problem);
}

/* ---- Naming the image at fault --------------------------------------------------------------- */

void conversation_trace(json_object *part, json_object *source) {
    if (part)
        json_object_set_userdata(part, source, NULL);
}

/* Adds such as ".input[2].content[0]". */
static bool find_path(json_object *value, const json_object *wanted, buffer *path) {
    size_t size = path->size;
    if (value == wanted)
        return true;
    for (size_t i = 0; i < json_length(value); i++, buffer_truncate(path, size)) {
        buffer_add_format(path, "[%zu]", i);
        if (find_path(json_object_array_get_idx(value, i), wanted, path))
            return true;
    }
    if (!json_object_is_type(value, json_type_object))
        return false;
    json_object_iter member;
    json_object_object_foreachC(value, member) {
        buffer_add_format(path, ".%.64s", member.key);
        if (find_path(member.val, wanted, path))
            return true;
        buffer_truncate(path, size);
    }
    return false;
}

/* The item of an array that the text names after `opening`, as in "messages[2]"; or NULL. */
static json_object *read_place(char **text, const char *opening, json_object *array) {
    if (!string_starts_with(*text, opening))
        return NULL;
    size_t index = strtoul(*text + strlen(opening), text, 10);
    *text += **text == ']';
    return index < json_length(array) ? json_object_array_get_idx(array, index) : NULL;
}

/* An error names a place in `messages`, which the client of another protocol has never seen. */
static void name_source(const conversation *self, job *work) {
    ingle_error *error = &work->problem.error;
    char *rest = error->message;
    json_object *message = read_place(&rest, "messages[", self->messages);
    json_object *part = read_place(&rest, ".content[", json_get(message, "content"));
    json_object *source = part ? json_object_get_userdata(part) : NULL;
    if (!source)
        return;
    if (string_starts_with(rest, ".image_url"))
        rest += strcspn(rest, " :");
    buffer path = {0};
    bool is_found = find_path(work->body, source, &path) && !path.failed;
    error_write(error, error->status, "%s%s%s",
                is_found                      ? path.data + 1
                : json_get(part, "audio_url") ? "an earlier recording"
                                              : "an earlier image",
                rest, self->image_advice ? self->image_advice : "");
    buffer_free(&path);
}

/* ---- The prompt ------------------------------------------------------------------------------ */

static bool spell(json_object *value, const char **json, failure *problem) {
    return !value || (*json = field_json(value)) || failure_memory(problem);
}

/* Where masks keep the model to the allowed tools, it sees them all, so the prefix stays cached. If
 * every tool is deferred, none is, or the model would not be told how to call. */
static json_object *shown_tools(const conversation *self) {
    return self->allowed && self->mode == TOOLS_AUTO ? self->allowed
           : json_length(self->listed)               ? self->listed
                                                     : self->tools;
}

ingle_prompt *conversation_render(const conversation *self, job *work) {
    failure *problem = &work->problem;
    ingle_conversation whole = self->settings;
    whole.cache_scope = work->options.cache_scope ^ work->cache_scope;
    json_object *shown = shown_tools(self);
    if (self->listed && !json_length(shown))
        shown = NULL;
    bool ok = media_resolve(&work->images, ingle_model_describe(work->served->model),
                            self->messages, problem) &&
              spell(self->messages, &whole.messages_json, problem) &&
              spell(shown, &whole.tools_json, problem) &&
              spell(self->variables, &whole.variables_json, problem);
    ingle_prompt *prompt =
        ok ? ingle_apply_template(work->served->model, &whole, &problem->error) : NULL;
    if (ok && !prompt)
        failure_write_error(problem, problem->error.field ? problem->error.field : self->field);
    else if (problem->status == 400)
        failure_write(problem, 400, problem->code, self->field);
    if (problem->status == 400)
        name_source(self, work);
    return prompt;
}

static bool set_calls(const conversation *self, job *work) {
    ingle_request_options *options = &work->options;
    if (self->mode == TOOLS_NONE || !json_length(callable_tools(self)))
        return true;
    options->max_calls = self->one_call || self->called_tool ? 1 : -1;
    options->must_call = self->mode == TOOLS_REQUIRED;
    return job_keep(work, field_json(callable_tools(self)), &work->prompts->tools_json) &&
           (!self->called_tool || job_keep(work, self->called_tool, &options->called_tool));
}

bool conversation_ask_rendered(const conversation *self, job *work, ingle_prompt *prompt) {
    bool ok = prompt && check_choice(self, &work->problem) &&
              job_make_prompts(work, 1, self->field) && job_set_prompt(work, 0, prompt) &&
              set_calls(self, work);
    if (ok && prompt->images)
        work->rendered = prompt;
    else
        ingle_prompt_free(prompt);
    return ok;
}

bool conversation_ask(const conversation *self, job *work) {
    return conversation_ask_rendered(self, work, conversation_render(self, work));
}

bool conversation_count(const conversation *self, job *work, const char *members) {
    ingle_prompt *prompt = conversation_render(self, work);
    if (!prompt)
        return false;
    buffer_add_format(&work->output, "{%s\"input_tokens\":%zu}", members, prompt->count);
    ingle_prompt_free(prompt);
    return true;
}
