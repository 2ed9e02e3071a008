/* What messages a template can take, learnt when it loads. */
#include "chat/probe.h"

#include "base/memory.h"

#include <string.h>

#define LATE_SYSTEM TURN("system", "\"LATE_TEXT\"")
#define NEXT_ANSWER TURN("assistant", "\"NEXT_TEXT\"")
#define RESULT TURN("tool", "\"RESULT_TEXT\",\"tool_call_id\":\"abc123xyz\"")
#define DESCRIBED(text) "{\"type\":\"string\",\"description\":\"" text "\"}"
#define REFERENCE "\"$ref\":\"#/$defs/D\""
#define DEFINITIONS "\"$defs\":{\"D\":{\"anyOf\":[{\"properties\":{\"NAME_TEXT\":{}}}]}}"
#define PART(text) "{\"type\":\"text\",\"text\":\"" text "\"}"
#define PARTS "[" PART("FIRST_TEXT") "," PART("SECOND_TEXT") "," PART("THIRD_TEXT") "]"
#define THOUGHT "{\"type\":\"thinking\",\"thinking\":\"THOUGHT_TEXT\"}"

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

/* After a probe with an object, whether a string gives the same text. */
static bool takes_either(prober *probe, call_trial form) {
    buffer first = probe->text;
    probe->text = (buffer){0};
    form.as_string = true;
    bool same = probe_shows_call(probe, form) && strcmp(first.data, probe->text.data) == 0;
    buffer_free(&first);
    return same;
}

static void learn_company(prober *probe, call_trial form, template_caps *caps) {
    form.after_other = true;
    caps->takes_one_call = !probe_shows_call(probe, form);
    form.after_other = false;
    form.user_follows = true;
    caps->refuses_user_after_result = !probe_shows_call(probe, form);
    form.user_follows = false;
    form.fields = "\"content\":\"ASSISTANT_TEXT\",";
    caps->loses_calls_beside_text = !probe_shows_call(probe, form);
    form.fields = "\"content\":\"ASSISTANT_TEXT\",\"thinking\":\"THOUGHT_TEXT\",";
    caps->refuses_text_and_reasoning =
        !caps->loses_calls_beside_text && !probe_shows_call(probe, form);
}

static bool needs_results(prober *probe, call_trial form) {
    form.result = NULL;
    probe_shows_call(probe, form);
    buffer opened = probe_between(probe, "ARGUMENT_TEXT", NULL);
    probe_set(probe, "add_generation_prompt", "false");
    bool opens_nothing = probe_shows_call(probe, form) && opened.size &&
                         string_ends_with(probe->text.data, opened.data);
    probe_set(probe, "add_generation_prompt", NULL);
    buffer_free(&opened);
    form.user_follows = true;
    return opens_nothing || !probe_shows_call(probe, form);
}

/* Whether text beside a call is left out, or put after the result. */
static bool misplaces_text(prober *probe, call_trial form) {
    form.fields = "\"content\":\"ASSISTANT_TEXT\",";
    if (!probe_shows_call(probe, form))
        return false;
    const char *text = strstr(probe->text.data, "ASSISTANT_TEXT");
    return !text || (probe_has(probe, "RESULT_TEXT") && !strstr(text, "RESULT_TEXT"));
}

static bool forgets_preambles(prober *probe, call_trial form) {
    form.fields = "\"content\":\"PREAMBLE_TEXT\",";
    form.answer_follows = form.user_follows = true;
    return probe_shows_call(probe, form) && probe_has(probe, "<|start|>assistant to=functions.") &&
           !probe_has(probe, "PREAMBLE_TEXT");
}

/* What the template writes before a call's name, but not before an answer. */
static void learn_call_start(prober *probe, call_trial form, template_caps *caps) {
    probe_render(probe, "[" USER "," ASSISTANT "]");
    buffer answer = probe_between(probe, "USER_TEXT", "ASSISTANT_TEXT");
    if (string_ends_with(buffer_string(&answer), " "))
        buffer_truncate(&answer, answer.size - 1);
    form.name = "NAME_TEXT";
    probe_shows_call(probe, form);
    buffer call = probe_between(probe, "USER_TEXT", form.name);
    if (call.size > answer.size && string_starts_with(call.data, buffer_string(&answer))) {
        const char *start = call.data + answer.size, *id = strstr(start, form.id);
        size_t size = id ? (size_t)(id - start) : strlen(start);
        memcpy(caps->call_start, start, MIN(size, sizeof caps->call_start - 1));
    }
    buffer_free(&answer);
    buffer_free(&call);
}

static void learn_calls(prober *probe, template_caps *caps) {
    call_trial form = probe_usual_call(caps);
    bool renders = false;
    probe->with_tools = true;
    caps->hides_tools = !probe_shows(probe, "[" USER "]", "probe") && probe_has(probe, "USER_TEXT");
    for (int trial = 0; trial < 2 * CHAT_BLANK_COUNT && !caps->shows_calls; trial++) {
        form.as_string = trial % 2;
        form.blank = (chat_blank)(trial / 2);
        caps->shows_calls = probe_shows_call(probe, form);
        renders |= form.blank == CHAT_BLANK_STRING && probe->text.size > 0;
    }
    if (!caps->shows_calls) {
        caps->refuses_calls = !renders;
        caps->loses_calls_beside_text = true;
        caps->shows_results = probe_shows(
            probe, "[" USER "," ASSISTANT "," TURN("tool", "\"RESULT_TEXT\"") "]", "RESULT_TEXT");
        return;
    }
    caps->shows_results = probe_has(probe, "RESULT_TEXT");
    caps->blank = form.blank;
    caps->arguments = form.as_string              ? CHAT_ARGUMENTS_STRING
                      : takes_either(probe, form) ? CHAT_ARGUMENTS_EITHER
                                                  : CHAT_ARGUMENTS_OBJECT;
    if (probe_shows_call(probe, (call_trial){form.as_string, form.blank, form.id, PARTS}) &&
        has_parts(probe))
        caps->reads_parts |= CHAT_TOOL;
    learn_company(probe, form, caps);
    caps->needs_results = needs_results(probe, form);
    if (!caps->loses_calls_beside_text && misplaces_text(probe, form))
        learn_call_start(probe, form, caps);
    if (!*caps->call_start && forgets_preambles(probe, form)) {
        caps->forgets_preambles = true;
        strcpy(caps->call_start, " to=functions.");
    }
    form.id = "call_with_a_longer_id";
    caps->needs_short_ids = !probe_shows_call(probe, form);
    form.name = "NAME_TEXT";
    caps->names_by_id =
        probe_shows_call(probe, form) && probe_has(probe, form.id) && !probe_has(probe, form.name);
}

static void learn_schemas(prober *probe, template_caps *caps) {
    probe->forgives_limits = true; /* some recurse for ever on a schema that they do not expect */
    probe_set(
        probe, "tools",
        PROBE_TOOL("\"properties\":{\"key\":{" REFERENCE ",\"description\":\"\"}}," DEFINITIONS));
    caps->copies_schemas = probe_shows(probe, "[" USER "]", "NAME_TEXT");
    probe_set(probe, "tools", PROBE_TOOL(REFERENCE "," DEFINITIONS));
    caps->copies_combined_root = probe_shows(probe, "[" USER "]", "NAME_TEXT");
    probe_set(probe, "tools",
              PROBE_TOOL("\"properties\":{\"key\":" DESCRIBED("KEY_TEXT") ",\"type\":" DESCRIBED(
                  "NAME_TEXT") "}"));
    caps->describes_parameters = probe_shows(probe, "[" USER "]", "KEY_TEXT");
    caps->hides_keyword_names = caps->describes_parameters && !probe_has(probe, "NAME_TEXT");
    probe_set(probe, "tools", NULL);
    probe->forgives_limits = false;
}

/* Whether, after the answer in these messages and before `word`, the template closes the turn and
 * opens none. `closing` is what it writes between an answer and a user's text. */
static bool stays_closed(prober *probe, const char *messages, const char *word,
                         const buffer *closing) {
    if (!probe_shows(probe, messages, "ASSISTANT_TEXT") || (word && !probe_has(probe, word)))
        return true;
    buffer text = probe_between(probe, "ASSISTANT_TEXT", word);
    bool is_closed = strspn(buffer_string(&text), " \n") < text.size &&
                     string_starts_with(buffer_string(closing), text.data);
    buffer_free(&text);
    return is_closed;
}

/* Whether an answer that comes first is refused, or not opened as one after a user's text is. */
static bool needs_user_first(prober *probe) {
    enum { COMPARED_BYTES = 3 };
    probe_render(probe, "[" USER "," ASSISTANT "," NEXT_USER "]");
    buffer usual = probe_between(probe, "USER_TEXT", "ASSISTANT_TEXT");
    bool is_shown = probe_shows(probe, "[" ASSISTANT "," NEXT_USER "]", "ASSISTANT_TEXT");
    buffer first = probe_between(probe, NULL, "ASSISTANT_TEXT");
    size_t from = usual.size;
    while (from && strchr(" \n", usual.data[from - 1]))
        from--;
    from -= MIN(from, COMPARED_BYTES);
    bool is_opened = string_ends_with(buffer_string(&first), buffer_string(&usual) + from);
    buffer_free(&usual);
    buffer_free(&first);
    return !is_shown || !is_opened;
}

/* Whether the template takes a system message alone, but opens no turn after it. */
static bool ignores_lone_system(prober *probe) {
    probe_set(probe, "add_generation_prompt", "false");
    probe_render(probe, "[" SYSTEM "]");
    probe_set(probe, "add_generation_prompt", NULL);
    buffer closed = probe_between(probe, NULL, NULL);
    bool ignores = probe_render(probe, "[" SYSTEM "]") &&
                   strcmp(buffer_string(&closed), buffer_string(&probe->text)) == 0;
    buffer_free(&closed);
    return ignores;
}

static void learn_order(prober *probe, template_caps *caps) {
    caps->repeats_user = probe_shows(probe, "[" USER "," NEXT_USER "]", "USER_TEXT") &&
                         probe_has(probe, "NEXT_TEXT");
    caps->repeats_assistant = true;
    if (!probe_shows(probe, "[" USER "," ASSISTANT "," NEXT_USER "]", "ASSISTANT_TEXT"))
        return;
    buffer closing = probe_between(probe, "ASSISTANT_TEXT", "NEXT_TEXT");
    caps->repeats_assistant = !stays_closed(
        probe, "[" USER "," ASSISTANT "," NEXT_ANSWER "," USER "]", "NEXT_TEXT", &closing);
    caps->needs_user_last = stays_closed(probe, "[" USER "," ASSISTANT "]", NULL, &closing);
    buffer_free(&closing);
    caps->needs_user = !probe_render(probe, "[" ASSISTANT "]") || ignores_lone_system(probe);
    caps->needs_user_first = needs_user_first(probe);
    probe->with_tools = true;
    caps->tools_need_user_first = needs_user_first(probe);
    caps->takes_lone_system = probe_shows(probe, "[" SYSTEM "]", "SYSTEM_TEXT");
    probe->with_tools = caps->needs_tools;
}

bool template_caps_learn(chat_format *format, chat_template *template, const char *source,
                         ingle_error *error) {
    template_caps *caps = &template->caps;
    prober probe = {.format = format, .template = template, .own_text = &format->source};
    caps->needs_parts = !probe_shows(&probe, "[" USER "]", "USER_TEXT") &&
                        probe_render(&probe, "[" TURN("user", PARTS) "]") && has_parts(&probe);
    probe.with_tools = !probe_shows(&probe, "[" USER "]", "USER_TEXT"); /* some cannot do without */
    caps->needs_tools = probe.with_tools;
    thinking_learn(&probe, source, &template->thinking);
    if (probe.with_tools && !probe_shows(&probe, "[" USER "]", "USER_TEXT")) {
        /* Nothing can be learnt, so messages go to it as they are. */
        *caps = (template_caps){.shows_system = true,
                                .shows_late_system = true,
                                .repeats_user = true,
                                .repeats_assistant = true,
                                .copies_schemas = true,
                                .copies_combined_root = true,
                                .shows_lone_result = true,
                                .reads_parts = CHAT_ANY_ROLE,
                                .shows_calls = true,
                                .shows_results = true};
    } else {
        caps->shows_system = probe_shows(&probe, "[" SYSTEM "," USER "]", "SYSTEM_TEXT");
        caps->shows_late_system =
            probe_shows(&probe, "[" SYSTEM "," USER "," ASSISTANT "," LATE_SYSTEM "," USER "]",
                        "LATE_TEXT") &&
            probe_has(&probe, "SYSTEM_TEXT");
        caps->system_needs_user_last =
            probe_shows(&probe, "[" SYSTEM "," USER "," ASSISTANT "]", "USER_TEXT") &&
            !probe_has(&probe, "SYSTEM_TEXT");
        learn_order(&probe, caps);
        caps->reads_parts = roles_with_parts(&probe);
        caps->reasoning_in_parts = reads_reasoning_parts(&probe);
        learn_calls(&probe, caps);
        caps->shows_lone_result =
            !caps->needs_results && probe_shows(&probe, "[" USER "," RESULT "]", "RESULT_TEXT") &&
            probe_shows(&probe, "[" USER "," ASSISTANT "," RESULT "," NEXT_ANSWER "]",
                        "RESULT_TEXT");
        learn_schemas(&probe, caps);
    }
    /* Many templates print any role that they are given, even one that the model has never seen. */
    caps->knows_developer =
        (strstr(source, "'developer'") || strstr(source, "\"developer\"")) &&
        probe_shows(&probe, "[" TURN("developer", "\"SYSTEM_TEXT\"") "," USER "]", "SYSTEM_TEXT");
    return probe_finish(&probe, error);
}
