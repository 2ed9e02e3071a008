/* Templates do not declare what they accept. So each is shown a few small conversations when it
 * loads, and judged by whether it fails and by which of their words come out. */
#include "chat/format.h"

#include "base/memory.h"

#include <string.h>

#define TURN(role, content) "{\"role\":\"" role "\",\"content\":" content "}"
#define SYSTEM TURN("system", "\"SYSTEM_TEXT\"")
#define LATE_SYSTEM TURN("system", "\"LATE_TEXT\"")
#define USER TURN("user", "\"USER_TEXT\"")
#define ASSISTANT TURN("assistant", "\"ASSISTANT_TEXT\"")
#define PART(text) "{\"type\":\"text\",\"text\":\"" text "\"}"
#define PARTS "[" PART("FIRST_TEXT") "," PART("SECOND_TEXT") "," PART("THIRD_TEXT") "]"
#define SHORT_ID "abc123xyz"
#define OTHER_CALL(arguments)                                                       \
    "{\"id\":\"xyz123abc\",\"type\":\"function\",\"function\":{\"name\":\"probe\"," \
    "\"arguments\":" arguments "}},"
#define THOUGHT "{\"type\":\"thinking\",\"thinking\":\"THOUGHT_TEXT\"}"
#define TOOLS                                                                                \
    "[{\"type\":\"function\",\"function\":{\"name\":\"probe\",\"description\":\"A probe.\"," \
    "\"parameters\":{\"type\":\"object\",\"properties\":{\"key\":{\"type\":\"string\","      \
    "\"description\":\"A key.\"}},\"required\":[\"key\"]}}}]"

enum { MAX_KEPT_BYTES = 65536 }; /* of one probe's output */

typedef struct prober {
    chat_format *format;
    const template_tree *tree;
    bool with_tools;
    buffer text;       /* of the latest probe; empty if the template refused it */
    ingle_error fault; /* a failure other than a refusal, which ends the probing */
} prober;

/* The form of a call and its result. */
typedef struct call_trial {
    bool as_string;
    chat_blank blank;
    const char *id;
    const char *result;
    const char *fields;     /* NULL, or the turn's other members, instead of a blank content */
    const char *first_call; /* NULL, or another that comes before it */
    bool user_follows;
    const char *name; /* NULL for the tool's */
} call_trial;

static bool set_parsed(json_object *variables, const char *name, const char *text,
                       ingle_error *error) {
    json_object *parsed;
    return json_parse(text, strlen(text), JSON_STRICT, &parsed, error) &&
           message_set(variables, name, parsed, error);
}

static bool has(const prober *probe, const char *word) {
    return strstr(buffer_string(&probe->text), word) != NULL;
}

/* A marker such as '<|' + role + '|>' is nowhere in the source, but users must not spell it. */
static void keep_own_text(prober *probe, const buffer *origins) {
    for (size_t at = 0; at < MIN(origins->size, MAX_KEPT_BYTES); at++)
        buffer_add(&probe->format->source,
                   origins->data[at] == TEXT_TRUSTED ? &probe->text.data[at] : "\n", 1);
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
              (!probe->with_tools || set_parsed(variables, "tools", TOOLS, &error));
    json_object *turns = json_get(variables, "messages");
    for (size_t i = 0; i < json_length(turns); i++)
        chat_message_mark(json_object_array_get_idx(turns, i));
    if (ok && template_render(probe->tree, variables, &probe->text, &origins, &error))
        keep_own_text(probe, &origins);
    else if (error.status != INGLE_ERROR_TEMPLATE)
        probe->fault = error;
    json_object_put(variables);
    buffer_free(&origins);
    return has(probe, word);
}

/* Whether all of PARTS came out, and as text rather than as a list. */
static bool has_parts(const prober *probe) {
    return has(probe, "FIRST_TEXT") && has(probe, "SECOND_TEXT") && has(probe, "THIRD_TEXT") &&
           !has(probe, "'SECOND_TEXT'") && !has(probe, "\"SECOND_TEXT\"");
}

static unsigned roles_with_parts(prober *probe) {
    static const struct {
        unsigned role;
        const char *messages;
    } trials[] = {
        {CHAT_SYSTEM, "[" TURN("system", PARTS) "," USER "]"},
        {CHAT_USER, "[" TURN("user", PARTS) "]"},
        {CHAT_ASSISTANT, "[" USER "," TURN("assistant", PARTS) "," USER "]"},
    };
    unsigned roles = 0;
    for (size_t i = 0; i < COUNT_OF(trials); i++)
        if (shows(probe, trials[i].messages, "FIRST_TEXT") && has_parts(probe))
            roles |= trials[i].role;
    return roles;
}

static bool reads_reasoning_parts(prober *probe) {
    static const char as_part[] =
        "[" USER "," TURN("assistant", "[" THOUGHT "," PART("FIRST_TEXT") "]") "]";
    static const char as_field[] = "[" USER "," TURN(
        "assistant",
        "\"FIRST_TEXT\",\"reasoning_content\":\"THOUGHT_TEXT\",\"thinking\":\"THOUGHT_TEXT\"") "]";
    return shows(probe, as_part, "THOUGHT_TEXT") && !has(probe, "'THOUGHT_TEXT'") &&
           !has(probe, "\"THOUGHT_TEXT\"") && !shows(probe, as_field, "THOUGHT_TEXT");
}

/* Whether a call in this form comes out, neither as Python's repr nor encoded twice. */
static bool shows_call(prober *probe, call_trial form) {
    static const char *const contents[CHAT_BLANK_COUNT] = {"", "\"content\":\"\",",
                                                           "\"content\":null,"};
    char *messages = string_format(
        "[" USER ",{\"role\":\"assistant\",%s\"tool_calls\":[%s{\"id\":\"%s\","
        "\"type\":\"function\",\"function\":{\"name\":\"%s\",\"arguments\":%s}}]},"
        "{\"role\":\"tool\",\"name\":\"probe\",\"tool_call_id\":\"%s\",\"content\":%s}%s]",
        form.fields ? form.fields : contents[form.blank], form.first_call ? form.first_call : "",
        form.id, form.name ? form.name : "probe",
        form.as_string ? "\"{\\\"key\\\": \\\"ARGUMENT_TEXT\\\"}\"" : "{\"key\":\"ARGUMENT_TEXT\"}",
        form.id, form.result, form.user_follows ? "," USER : "");
    bool shown = shows(probe, messages, "ARGUMENT_TEXT") && !has(probe, "{'key': ") &&
                 !has(probe, "\\\"ARGUMENT_TEXT");
    free(messages);
    return shown;
}

/* After a probe with an object, whether a string gives the same text. */
static bool takes_either(prober *probe, call_trial form) {
    buffer first = probe->text;
    probe->text = (buffer){0};
    form.as_string = true;
    bool same = shows_call(probe, form) && strcmp(first.data, probe->text.data) == 0;
    buffer_free(&first);
    return same;
}

static void learn_company(prober *probe, call_trial form, chat_habits *habits) {
    form.first_call = form.as_string ? OTHER_CALL("\"{}\"") : OTHER_CALL("{}");
    habits->takes_one_call = !shows_call(probe, form);
    form.first_call = NULL;
    form.user_follows = true;
    habits->refuses_user_after_result = !shows_call(probe, form);
    form.user_follows = false;
    form.fields = "\"content\":\"ASSISTANT_TEXT\",";
    habits->loses_calls_beside_text = !shows_call(probe, form);
    form.fields = "\"content\":\"ASSISTANT_TEXT\",\"thinking\":\"THOUGHT_TEXT\",";
    habits->refuses_text_and_reasoning =
        !habits->loses_calls_beside_text && !shows_call(probe, form);
}

static void learn_calls(prober *probe, chat_habits *habits) {
    call_trial form = {.id = SHORT_ID, .result = "\"RESULT_TEXT\""};
    bool renders = false;
    probe->with_tools = true;
    habits->hides_tools = !shows(probe, "[" USER "]", "probe") && has(probe, "USER_TEXT");
    for (int trial = 0; trial < 2 * CHAT_BLANK_COUNT && !habits->shows_calls; trial++) {
        form.as_string = trial % 2;
        form.blank = (chat_blank)(trial / 2);
        habits->shows_calls = shows_call(probe, form);
        renders |= form.blank == CHAT_BLANK_STRING && probe->text.size > 0;
    }
    if (!habits->shows_calls) {
        habits->refuses_calls = !renders;
        habits->loses_calls_beside_text = true;
        habits->shows_results = shows(
            probe, "[" USER "," ASSISTANT "," TURN("tool", "\"RESULT_TEXT\"") "]", "RESULT_TEXT");
        return;
    }
    habits->shows_results = has(probe, "RESULT_TEXT");
    habits->blank = form.blank;
    habits->arguments = form.as_string              ? CHAT_ARGUMENTS_STRING
                        : takes_either(probe, form) ? CHAT_ARGUMENTS_EITHER
                                                    : CHAT_ARGUMENTS_OBJECT;
    if (shows_call(probe, (call_trial){form.as_string, form.blank, SHORT_ID, PARTS}) &&
        has_parts(probe))
        habits->reads_parts |= CHAT_TOOL;
    learn_company(probe, form, habits);
    form.id = "call_with_a_longer_id";
    habits->needs_short_ids = !shows_call(probe, form);
    form.name = "NAME_TEXT";
    habits->names_by_id = shows_call(probe, form) && has(probe, form.id) && !has(probe, form.name);
}

bool chat_habits_learn(chat_format *format, chat_template *template, const char *source,
                       ingle_error *error) {
    chat_habits *habits = &template->habits;
    prober probe = {.format = format, .tree = template->tree};
    probe.with_tools = !shows(&probe, "[" USER "]", "USER_TEXT"); /* some cannot do without */
    if (probe.with_tools && !shows(&probe, "[" USER "]", "USER_TEXT")) {
        /* Nothing can be learnt, so messages go to it as they are. */
        *habits = (chat_habits){.shows_system = true,
                                .shows_late_system = true,
                                .repeats_user = true,
                                .reads_parts = CHAT_ANY_ROLE,
                                .shows_calls = true,
                                .shows_results = true};
    } else {
        habits->shows_system = shows(&probe, "[" SYSTEM "," USER "]", "SYSTEM_TEXT");
        habits->shows_late_system =
            shows(&probe, "[" SYSTEM "," USER "," ASSISTANT "," LATE_SYSTEM "," USER "]",
                  "LATE_TEXT") &&
            has(&probe, "SYSTEM_TEXT");
        habits->repeats_user = shows(&probe, "[" USER "," USER "]", "USER_TEXT");
        habits->reads_parts = roles_with_parts(&probe);
        habits->reasoning_in_parts = reads_reasoning_parts(&probe);
        learn_calls(&probe, habits);
    }
    /* Many templates print any role that they are given, even one that the model has never seen. */
    habits->knows_developer =
        (strstr(source, "'developer'") || strstr(source, "\"developer\"")) &&
        shows(&probe, "[" TURN("developer", "\"SYSTEM_TEXT\"") "," USER "]", "SYSTEM_TEXT");
    buffer_free(&probe.text);
    return !probe.fault.status || error_set(error, probe.fault.status, "%s", probe.fault.message);
}
