#include "chat/thinking.h"

#include "base/memory.h"
#include "chat/probe.h"

#include <stdio.h>
#include <string.h>

#define EFFORT "reasoning_effort"

enum { UNSET = -1, NONE, MINIMAL, LOW, MEDIUM, HIGH, XHIGH, MOST, EFFORT_COUNT };

static const char *const efforts[EFFORT_COUNT] = {"none", "minimal", "low", "medium",
                                                  "high", "xhigh",   "max"};

typedef struct thinking_switch {
    const char *name;
    const char *on; /* as JSON; NULL leaves the template's default */
    const char *off;
} thinking_switch;

static const thinking_switch switches[] = {
    {"enable_thinking", "true", "false"},
    {"enable_reasoning", "true", "false"},
    {"thinking", "true", "false"},
    {"thinking_budget", NULL, "0"},
};

/* ---- What a template takes ------------------------------------------------------------------- */

/* Whether the template takes this setting; *text is then its prompt. */
static bool try_setting(prober *probe, const char *name, const char *json, buffer *text) {
    probe_set(probe, name, json);
    bool renders = probe_render(probe, "[" USER "]");
    probe_set(probe, name, NULL);
    buffer_free(text);
    *text = probe_between(probe, NULL, NULL);
    return renders;
}

static bool is_same(const buffer *first, const buffer *second) {
    return strcmp(buffer_string(first), buffer_string(second)) == 0;
}

/* A name that changes nothing may be only a local variable, so any that does comes first. */
static void learn_switch(prober *probe, thinking_caps *caps) {
    buffer on = {0}, off = {0};
    for (size_t i = 0; i < COUNT_OF(switches) && is_same(&on, &off); i++) {
        const thinking_switch *control = &switches[i];
        if (!template_mentions(probe->template->tree, control->name))
            continue;
        bool takes_on = try_setting(probe, control->name, control->on, &on);
        bool takes_off = try_setting(probe, control->name, control->off, &off);
        if (!caps->control || !is_same(&on, &off))
            *caps = (thinking_caps){true, control, takes_off && !takes_on, takes_on && !takes_off};
    }
    buffer_free(&on);
    buffer_free(&off);
}

static bool is_quoted(const char *source, const char *word) {
    char single[16], twice[16];
    snprintf(single, sizeof single, "'%s'", word);
    snprintf(twice, sizeof twice, "\"%s\"", word);
    return strstr(source, single) || strstr(source, twice);
}

/* A template refuses an effort that it does not know, prints it, or falls back on another. */
static void learn_efforts(prober *probe, const char *source, thinking_caps *caps) {
    buffer usual = {0}, unknown = {0}, text = {0};
    try_setting(probe, EFFORT, NULL, &usual);
    bool falls_back = try_setting(probe, EFFORT, "\"unheard\"", &unknown), names_fallback = false;
    caps->prints_any_effort = probe_has(probe, "nheard") || probe_has(probe, "NHEARD");
    for (int effort = NONE; effort < EFFORT_COUNT; effort++) {
        char json[16];
        snprintf(json, sizeof json, "\"%s\"", efforts[effort]);
        if (!try_setting(probe, EFFORT, json, &text))
            continue;
        bool is_fallback = falls_back && is_same(&text, &unknown);
        bool is_in_doubt =
            is_fallback || (caps->prints_any_effort && (effort < LOW || effort > HIGH));
        if (is_in_doubt && !is_quoted(source, efforts[effort]))
            continue;
        caps->efforts |= 1u << effort;
        caps->rests_by_default |= effort == NONE && is_same(&text, &usual);
        names_fallback |= is_fallback;
    }
    if (falls_back && !names_fallback)
        caps->efforts |= 1u << MEDIUM;
    buffer_free(&usual);
    buffer_free(&unknown);
    buffer_free(&text);
}

void thinking_learn(prober *probe, const char *source, thinking_caps *caps) {
    learn_switch(probe, caps);
    if (!template_mentions(probe->template->tree, EFFORT))
        return;
    caps->is_mentioned = true;
    const thinking_switch *control = caps->refuses_on ? NULL : caps->control;
    if (control)
        probe_set(probe, control->name, control->on);
    learn_efforts(probe, source, caps);
    if (control)
        probe_set(probe, control->name, NULL);
}

/* ---- What a request asks for ----------------------------------------------------------------- */

static int effort_named(const char *name) {
    for (int effort = NONE; name && effort < EFFORT_COUNT; effort++)
        if (strcmp(name, efforts[effort]) == 0)
            return effort;
    return UNSET;
}

static bool takes(const thinking_caps *caps, int effort) {
    return effort >= NONE && caps->efforts >> effort & 1;
}

/* Of two that are as near, the higher. Only "none" itself leads to "none". */
static int nearest(const thinking_caps *caps, int effort) {
    for (int step = 0; step < EFFORT_COUNT; step++) {
        if (takes(caps, effort + step))
            return effort + step;
        if (effort - step > NONE && takes(caps, effort - step))
            return effort - step;
    }
    return UNSET;
}

/* Clients name the switch of the model that they were written for. */
static ingle_thinking switch_in(const thinking_caps *caps, json_object *variables) {
    json_object *setting =
        caps->control && caps->control->on ? json_get(variables, caps->control->name) : NULL;
    for (size_t i = 0; !setting && i < COUNT_OF(switches); i++)
        setting = switches[i].on ? json_get(variables, switches[i].name) : NULL;
    if (!setting)
        return INGLE_THINKING_DEFAULT;
    return json_object_get_boolean(setting) ? INGLE_THINKING_ON : INGLE_THINKING_OFF;
}

static bool set_switch(const thinking_caps *caps, bool is_on, bool overrides,
                       json_object *variables, ingle_error *error) {
    const thinking_switch *control = caps->control;
    const char *setting = is_on ? control->on : control->off;
    if (is_on ? caps->refuses_on : caps->refuses_off) {
        json_object_object_del(variables, control->name);
        return true;
    }
    return !setting || (!overrides && json_get(variables, control->name)) ||
           message_set_parsed(variables, control->name, setting, error);
}

static int choose_effort(const thinking_caps *caps, ingle_thinking thinking, int effort) {
    bool has_switch = caps->control && !caps->refuses_off;
    if (thinking == INGLE_THINKING_OFF && (!has_switch || takes(caps, NONE)))
        return nearest(caps, NONE);
    if (effort > NONE)
        return nearest(caps, effort);
    return thinking == INGLE_THINKING_ON && caps->rests_by_default ? nearest(caps, MEDIUM) : UNSET;
}

bool thinking_set(const thinking_caps *caps, const ingle_conversation *conversation,
                  json_object *variables, bool *is_off, ingle_error *error) {
    int effort = effort_named(conversation->reasoning_effort);
    if (conversation->reasoning_effort && effort == UNSET)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         EFFORT " must be none, minimal, low, medium, high, xhigh or max");
    ingle_thinking thinking = conversation->thinking;
    if (thinking == INGLE_THINKING_DEFAULT)
        thinking = switch_in(caps, variables);
    if (thinking == INGLE_THINKING_DEFAULT && effort != UNSET)
        thinking = effort == NONE ? INGLE_THINKING_OFF : INGLE_THINKING_ON;
    /* The variable may also hold a word of the template's own, which stays. */
    bool keeps_variable = effort == UNSET && json_get(variables, EFFORT);
    if (keeps_variable && !caps->prints_any_effort) {
        effort = effort_named(json_get_string(variables, EFFORT));
        keeps_variable = effort == UNSET;
    }
    if (thinking == INGLE_THINKING_DEFAULT && effort == NONE)
        thinking = INGLE_THINKING_OFF;
    *is_off = thinking == INGLE_THINKING_OFF;
    if (caps->control && thinking != INGLE_THINKING_DEFAULT &&
        !set_switch(caps, !*is_off, conversation->thinking != INGLE_THINKING_DEFAULT, variables,
                    error))
        return false;
    if (keeps_variable && conversation->thinking != INGLE_THINKING_OFF)
        return true;
    effort = choose_effort(caps, thinking, effort);
    if (effort == UNSET && !keeps_variable)
        json_object_object_del(variables, EFFORT);
    return effort == UNSET || message_set_string(variables, EFFORT, efforts[effort], error);
}
