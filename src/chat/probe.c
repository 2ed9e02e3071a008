#include "chat/probe.h"

#include "base/memory.h"
#include "chat/typing.h"

#include <string.h>

#define TOOLS                                                                               \
    PROBE_TOOL("\"properties\":{\"key\":{\"type\":\"string\",\"description\":\"A key.\"}}," \
               "\"required\":[\"key\"]")
#define OTHER_CALL(arguments)                                                       \
    "{\"id\":\"xyz123abc\",\"type\":\"function\",\"function\":{\"name\":\"probe\"," \
    "\"arguments\":" arguments "}},"

enum { MAX_KEPT_BYTES = 65536 }; /* of one probe's output */

void probe_set_value(prober *probe, const char *name, json_object *value) {
    if (!probe->settings)
        probe->settings = json_object_new_object();
    message_set(probe->settings, name, value, &probe->fault);
}

void probe_set(prober *probe, const char *name, const char *json) {
    json_object *value;
    if (json && json_parse(json, strlen(json), JSON_STRICT, &value, &probe->fault))
        probe_set_value(probe, name, value);
    else if (probe->settings)
        json_object_object_del(probe->settings, name);
}

/* A marker such as '<|' + role + '|>' is nowhere in the source, but users must not spell it. */
static void keep_own_text(prober *probe) {
    for (size_t at = 0; probe->own_text && at < MIN(probe->origins.size, MAX_KEPT_BYTES); at++)
        buffer_add(probe->own_text,
                   probe->origins.data[at] == TEXT_TRUSTED ? &probe->text.data[at] : "\n", 1);
}

bool probe_render(prober *probe, const char *messages) {
    buffer_truncate(&probe->text, 0);
    buffer_truncate(&probe->origins, 0);
    if (probe->fault.status)
        return false;
    ingle_error error = {0};
    json_object *variables = chat_variables(probe->format);
    bool ok = ((variables && messages) || error_memory(&error)) &&
              message_set_parsed(variables, "messages", messages, &error) &&
              (!probe->with_tools || message_set_parsed(variables, "tools", TOOLS, &error)) &&
              message_set_all(variables, probe->settings, &error);
    json_object *turns = json_get(variables, "messages");
    for (size_t i = 0; ok && i < json_length(turns); i++)
        ok = chat_turn_finish(json_object_array_get_idx(turns, i), &probe->template->caps, &error);
    ok = ok &&
         template_render(probe->template->tree, variables, &probe->text, &probe->origins, &error);
    if (ok)
        keep_own_text(probe);
    else if (error.status != INGLE_ERROR_TEMPLATE &&
             (error.status != INGLE_ERROR_LIMIT || !probe->forgives_limits))
        probe->fault = error;
    json_object_put(variables);
    return ok;
}

bool probe_has(const prober *probe, const char *word) {
    return strstr(buffer_string(&probe->text), word) != NULL;
}

bool probe_shows(prober *probe, const char *messages, const char *word) {
    return probe_render(probe, messages) && probe_has(probe, word);
}

buffer probe_between(prober *probe, const char *first, const char *second) {
    buffer copy = {0};
    const char *start = strstr(buffer_string(&probe->text), first ? first : "");
    if (!start)
        return copy;
    start += first ? strlen(first) : 0;
    const char *end = second ? strstr(start, second) : start + strlen(start);
    if (end)
        buffer_add(&copy, start, (size_t)(end - start));
    if (copy.failed)
        (void)error_memory(&probe->fault);
    return copy;
}

call_trial probe_usual_call(const template_caps *caps) {
    return (call_trial){caps->arguments == CHAT_ARGUMENTS_STRING, caps->blank, "abc123xyz",
                        "\"RESULT_TEXT\""};
}

bool probe_shows_call(prober *probe, call_trial form) {
    static const char *const contents[CHAT_BLANK_COUNT] = {"", "\"content\":\"\",",
                                                           "\"content\":null,"};
    const char *other = form.as_string ? OTHER_CALL("\"{}\"") : OTHER_CALL("{}");
    buffer messages = {0};
    buffer_add_format(&messages,
                      "[" USER ",{\"role\":\"assistant\",%s\"tool_calls\":[%s{\"id\":\"%s\","
                      "\"type\":\"function\",\"function\":{\"name\":\"%s\",\"arguments\":%s}}]}",
                      form.fields ? form.fields : contents[form.blank],
                      form.after_other ? other : "", form.id, form.name ? form.name : "probe",
                      form.as_string ? "\"{\\\"key\\\": \\\"ARGUMENT_TEXT\\\"}\""
                                     : "{\"key\":\"ARGUMENT_TEXT\"}");
    if (form.result)
        buffer_add_format(
            &messages,
            ",{\"role\":\"tool\",\"name\":\"probe\",\"tool_call_id\":\"%s\",\"content\":%s}",
            form.id, form.result);
    buffer_add_string(&messages, form.answer_follows ? "," ASSISTANT : "");
    buffer_add_string(&messages, form.user_follows ? "," NEXT_USER "]" : "]");
    bool shown = probe_shows(probe, messages.failed ? NULL : messages.data, "ARGUMENT_TEXT") &&
                 !probe_has(probe, "{'key': ") && !probe_has(probe, "\\\"ARGUMENT_TEXT");
    buffer_free(&messages);
    return shown;
}

void probe_offer_parameter(prober *probe, json_object *schema) {
    probe_set(probe, "tools", TOOLS);
    json_object *tools = json_get(probe->settings, "tools");
    json_object *function = tools ? typing_function_at(tools, 0) : NULL;
    message_set(json_get(json_get(function, "parameters"), "properties"), "key", schema,
                &probe->fault);
}

bool probe_finish(prober *probe, ingle_error *error) {
    json_object_put(probe->settings);
    buffer_free(&probe->text);
    buffer_free(&probe->origins);
    return !probe->fault.status ||
           error_set(error, probe->fault.status, "%s", probe->fault.message);
}
