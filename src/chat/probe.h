/* Templates do not declare what they accept. So each is shown small conversations, and judged by
 * whether it fails and by which of their words come out. */
#pragma once

#include "chat/format.h"

#define TURN(role, content) "{\"role\":\"" role "\",\"content\":" content "}"
#define SYSTEM TURN("system", "\"SYSTEM_TEXT\"")
#define USER TURN("user", "\"USER_TEXT\"")
#define ASSISTANT TURN("assistant", "\"ASSISTANT_TEXT\"")
#define NEXT_USER TURN("user", "\"NEXT_TEXT\"")
#define PROBE_TOOL(parameters)                                                               \
    "[{\"type\":\"function\",\"function\":{\"name\":\"probe\",\"description\":\"A probe.\"," \
    "\"parameters\":{\"type\":\"object\"," parameters "}}}]"

typedef struct prober {
    const chat_format *format;
    const chat_template *template;
    bool with_tools;       /* offer one, named "probe" */
    bool forgives_limits;  /* to pass one counts as a refusal */
    buffer *own_text;      /* NULL, or where to add what the template writes around the words */
    json_object *settings; /* see probe_set */
    buffer text, origins;  /* of the latest probe; empty if the template refused it */
    ingle_error fault;     /* a failure other than a refusal, which ends the probing */
} prober;

/* Sets a variable for the probes that follow to a JSON text, or with NULL unsets it. */
void probe_set(prober *probe, const char *name, const char *json);
/* The same for a value, which it takes. */
void probe_set_value(prober *probe, const char *name, json_object *value);

/* Whether the template takes these messages. NULL stands for a failed allocation. */
bool probe_render(prober *probe, const char *messages);
/* Whether it takes them and prints `word`. */
bool probe_shows(prober *probe, const char *messages, const char *word);
bool probe_has(const prober *probe, const char *word);
/* A copy of the latest text between two words, where NULL is its start or its end. Empty if either
 * is missing. */
buffer probe_between(prober *probe, const char *first, const char *second);

/* The form of a call, whose argument is ARGUMENT_TEXT, and of what is around it. */
typedef struct call_trial {
    bool as_string;
    chat_blank blank;
    const char *id;
    const char *result; /* its content, as JSON; NULL for no result */
    const char *fields; /* NULL, or the turn's other members, instead of a blank content */
    bool after_other;   /* another call comes before it */
    bool user_follows;
    const char *name; /* NULL for the tool's */
    bool answer_follows;
} call_trial;

call_trial probe_usual_call(const template_caps *caps);
/* Whether a call in this form comes out, neither as Python's repr nor encoded twice. */
bool probe_shows_call(prober *probe, call_trial form);

/* For the probes that follow, offers a tool with one parameter. Takes its schema. */
void probe_offer_parameter(prober *probe, json_object *schema);

/* Frees what the prober holds, and reports its fault. */
bool probe_finish(prober *probe, ingle_error *error);
