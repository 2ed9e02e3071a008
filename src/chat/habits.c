/* Templates do not declare what they accept. So each is shown a few small conversations when it
 * loads, and judged by whether it fails and by which of their words come out. */
#include "chat/format.h"

#include <string.h>

#define TURN(role, content) "{\"role\":\"" role "\",\"content\":" content "}"
#define SYSTEM TURN("system", "\"SYSTEM_TEXT\"")
#define LATE_SYSTEM TURN("system", "\"LATE_TEXT\"")
#define USER TURN("user", "\"USER_TEXT\"")
#define ASSISTANT TURN("assistant", "\"ASSISTANT_TEXT\"")
#define PARTS                                                                                     \
    TURN("user", "[{\"type\":\"text\",\"text\":\"FIRST_\"},{\"type\":\"text\",\"text\":\"PART\"}" \
                 "]")
#define RESULT(id)                                                                            \
    "{\"role\":\"tool\",\"name\":\"probe\",\"tool_call_id\":\"" id "\",\"content\":\"RESULT_" \
                                                                   "TEXT\"}"
#define TOOLS                                                                                \
    "[{\"type\":\"function\",\"function\":{\"name\":\"probe\",\"description\":\"A probe.\"," \
    "\"parameters\":{\"type\":\"object\",\"properties\":{\"key\":{\"type\":\"string\","      \
    "\"description\":\"A key.\"}},\"required\":[\"key\"]}}}]"

typedef struct prober {
    const chat_format *format;
    const template_tree *tree;
    bool with_tools;
    buffer text;       /* of the latest probe; empty if the template refused it */
    ingle_error fault; /* a failure other than a refusal, which ends the probing */
} prober;

static bool set_parsed(json_object *variables, const char *name, const char *text,
                       ingle_error *error) {
    json_object *parsed;
    return json_parse(text, strlen(text), JSON_STRICT, &parsed, error) &&
           chat_json_set(variables, name, parsed, error);
}

static bool has(const prober *probe, const char *word) {
    return strstr(buffer_string(&probe->text), word) != NULL;
}

/* Whether the template takes these messages and prints `word`. */
static bool shows(prober *probe, const char *messages, const char *word) {
    buffer_truncate(&probe->text, 0);
    if (probe->fault.status)
        return false;
    buffer origins = {0};
    ingle_error error = {0};
    json_object *variables = chat_variables(probe->format);
    bool ok = ((variables && messages) || error_memory(&error)) &&
              set_parsed(variables, "messages", messages, &error) &&
              (!probe->with_tools || set_parsed(variables, "tools", TOOLS, &error)) &&
              template_render(probe->tree, variables, &probe->text, &origins, &error);
    if (!ok && error.status != INGLE_ERROR_TEMPLATE)
        probe->fault = error;
    json_object_put(variables);
    buffer_free(&origins);
    return has(probe, word);
}

/* Whether a call in this form comes out, neither as Python's repr nor encoded twice. */
static bool shows_call(prober *probe, bool as_string, bool null_content, const char *id) {
    char *messages = string_format(
        "[" USER ",{\"role\":\"assistant\",\"content\":%s,\"tool_calls\":[{\"id\":\"%s\","
        "\"type\":\"function\",\"function\":{\"name\":\"probe\",\"arguments\":%s}}]}," RESULT(
            "%s") "]",
        null_content ? "null" : "\"\"", id,
        as_string ? "\"{\\\"key\\\": \\\"ARGUMENT_TEXT\\\"}\"" : "{\"key\":\"ARGUMENT_TEXT\"}", id);
    bool shown = shows(probe, messages, "ARGUMENT_TEXT") && !has(probe, "{'key': ") &&
                 !has(probe, "\\\"ARGUMENT_TEXT");
    free(messages);
    return shown;
}

static void learn_calls(prober *probe, chat_habits *habits) {
    enum { AS_STRING = 1, NULL_CONTENT = 2, FORM_COUNT = 4 };
    const char *short_id = "abc123xyz";
    int form = 0;
    probe->with_tools = true;
    while (form < FORM_COUNT && !shows_call(probe, form & AS_STRING, form & NULL_CONTENT, short_id))
        form++;
    habits->shows_calls = form < FORM_COUNT;
    if (!habits->shows_calls) {
        habits->shows_results =
            shows(probe, "[" USER "," ASSISTANT "," RESULT("abc123xyz") "]", "RESULT_TEXT");
        return;
    }
    habits->shows_results = has(probe, "RESULT_TEXT");
    habits->needs_null_content = form & NULL_CONTENT;
    habits->arguments = form & AS_STRING ? CHAT_ARGUMENTS_STRING : CHAT_ARGUMENTS_OBJECT;
    buffer first = probe->text;
    probe->text = (buffer){0};
    if (!(form & AS_STRING) && shows_call(probe, true, form & NULL_CONTENT, short_id) &&
        strcmp(first.data, probe->text.data) == 0)
        habits->arguments = CHAT_ARGUMENTS_EITHER;
    buffer_free(&first);
    habits->needs_short_ids =
        !shows_call(probe, form & AS_STRING, form & NULL_CONTENT, "call_with_a_longer_id");
}

bool chat_habits_learn(const chat_format *format, chat_template *template, const char *source,
                       ingle_error *error) {
    chat_habits *habits = &template->habits;
    prober probe = {.format = format, .tree = template->tree};
    probe.with_tools = !shows(&probe, "[" USER "]", "USER_TEXT"); /* some cannot do without */
    if (probe.with_tools && !shows(&probe, "[" USER "]", "USER_TEXT")) {
        /* Nothing can be learnt, so messages go to it as they are. */
        *habits = (chat_habits){.shows_system = true,
                                .shows_late_system = true,
                                .repeats_user = true,
                                .shows_calls = true,
                                .shows_results = true};
    } else {
        habits->shows_system = shows(&probe, "[" SYSTEM "," USER "]", "SYSTEM_TEXT");
        habits->shows_late_system =
            shows(&probe, "[" SYSTEM "," USER "," ASSISTANT "," LATE_SYSTEM "," USER "]",
                  "LATE_TEXT") &&
            has(&probe, "SYSTEM_TEXT");
        habits->repeats_user = shows(&probe, "[" USER "," USER "]", "USER_TEXT");
        habits->joins_parts = shows(&probe, "[" PARTS "]", "FIRST_PART");
        learn_calls(&probe, habits);
    }
    habits->knows_developer = strstr(source, "'developer'") || strstr(source, "\"developer\"");
    buffer_free(&probe.text);
    return !probe.fault.status || error_set(error, probe.fault.status, "%s", probe.fault.message);
}
