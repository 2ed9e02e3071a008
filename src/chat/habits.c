/* What messages a template can take, learnt when it loads. */
#include "chat/probe.h"

#include "base/memory.h"

#include <string.h>

#define LATE_SYSTEM TURN("system", "\"LATE_TEXT\"")
#define PART(text) "{\"type\":\"text\",\"text\":\"" text "\"}"
#define PARTS "[" PART("FIRST_TEXT") "," PART("SECOND_TEXT") "," PART("THIRD_TEXT") "]"
#define SHORT_ID "abc123xyz"
#define OTHER_CALL(arguments)                                                       \
    "{\"id\":\"xyz123abc\",\"type\":\"function\",\"function\":{\"name\":\"probe\"," \
    "\"arguments\":" arguments "}},"
#define THOUGHT "{\"type\":\"thinking\",\"thinking\":\"THOUGHT_TEXT\"}"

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

/* Whether all of PARTS came out, and as text rather than as a list. */
static bool has_parts(const prober *probe) {
    return probe_has(probe, "FIRST_TEXT") && probe_has(probe, "SECOND_TEXT") &&
           probe_has(probe, "THIRD_TEXT") && !probe_has(probe, "'SECOND_TEXT'") &&
           !probe_has(probe, "\"SECOND_TEXT\"");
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
        if (probe_shows(probe, trials[i].messages, "FIRST_TEXT") && has_parts(probe))
            roles |= trials[i].role;
    return roles;
}

static bool reads_reasoning_parts(prober *probe) {
    static const char as_part[] =
        "[" USER "," TURN("assistant", "[" THOUGHT "," PART("FIRST_TEXT") "]") "]";
    static const char as_field[] = "[" USER "," TURN(
        "assistant",
        "\"FIRST_TEXT\",\"reasoning_content\":\"THOUGHT_TEXT\",\"thinking\":\"THOUGHT_TEXT\"") "]";
    return probe_shows(probe, as_part, "THOUGHT_TEXT") && !probe_has(probe, "'THOUGHT_TEXT'") &&
           !probe_has(probe, "\"THOUGHT_TEXT\"") && !probe_shows(probe, as_field, "THOUGHT_TEXT");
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
    bool shown = probe_shows(probe, messages, "ARGUMENT_TEXT") && !probe_has(probe, "{'key': ") &&
                 !probe_has(probe, "\\\"ARGUMENT_TEXT");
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
    habits->hides_tools =
        !probe_shows(probe, "[" USER "]", "probe") && probe_has(probe, "USER_TEXT");
    for (int trial = 0; trial < 2 * CHAT_BLANK_COUNT && !habits->shows_calls; trial++) {
        form.as_string = trial % 2;
        form.blank = (chat_blank)(trial / 2);
        habits->shows_calls = shows_call(probe, form);
        renders |= form.blank == CHAT_BLANK_STRING && probe->text.size > 0;
    }
    if (!habits->shows_calls) {
        habits->refuses_calls = !renders;
        habits->loses_calls_beside_text = true;
        habits->shows_results = probe_shows(
            probe, "[" USER "," ASSISTANT "," TURN("tool", "\"RESULT_TEXT\"") "]", "RESULT_TEXT");
        return;
    }
    habits->shows_results = probe_has(probe, "RESULT_TEXT");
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
    habits->names_by_id =
        shows_call(probe, form) && probe_has(probe, form.id) && !probe_has(probe, form.name);
}

bool chat_habits_learn(chat_format *format, chat_template *template, const char *source,
                       ingle_error *error) {
    chat_habits *habits = &template->habits;
    prober probe = {.format = format, .tree = template->tree, .own_text = &format->source};
    probe.with_tools = !probe_shows(&probe, "[" USER "]", "USER_TEXT"); /* some cannot do without */
    thinking_learn(&probe, source, &template->thinking);
    if (probe.with_tools && !probe_shows(&probe, "[" USER "]", "USER_TEXT")) {
        /* Nothing can be learnt, so messages go to it as they are. */
        *habits = (chat_habits){.shows_system = true,
                                .shows_late_system = true,
                                .repeats_user = true,
                                .reads_parts = CHAT_ANY_ROLE,
                                .shows_calls = true,
                                .shows_results = true};
    } else {
        habits->shows_system = probe_shows(&probe, "[" SYSTEM "," USER "]", "SYSTEM_TEXT");
        habits->shows_late_system =
            probe_shows(&probe, "[" SYSTEM "," USER "," ASSISTANT "," LATE_SYSTEM "," USER "]",
                        "LATE_TEXT") &&
            probe_has(&probe, "SYSTEM_TEXT");
        habits->repeats_user = probe_shows(&probe, "[" USER "," USER "]", "USER_TEXT");
        habits->reads_parts = roles_with_parts(&probe);
        habits->reasoning_in_parts = reads_reasoning_parts(&probe);
        learn_calls(&probe, habits);
    }
    /* Many templates print any role that they are given, even one that the model has never seen. */
    habits->knows_developer =
        (strstr(source, "'developer'") || strstr(source, "\"developer\"")) &&
        probe_shows(&probe, "[" TURN("developer", "\"SYSTEM_TEXT\"") "," USER "]", "SYSTEM_TEXT");
    return probe_finish(&probe, error);
}
