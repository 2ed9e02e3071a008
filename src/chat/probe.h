/* Templates do not declare what they accept. So each is shown small conversations, and judged by
 * whether it fails and by which of their words come out. */
#pragma once

#include "chat/format.h"

#define TURN(role, content) "{\"role\":\"" role "\",\"content\":" content "}"
#define SYSTEM TURN("system", "\"SYSTEM_TEXT\"")
#define USER TURN("user", "\"USER_TEXT\"")
#define ASSISTANT TURN("assistant", "\"ASSISTANT_TEXT\"")
#define NEXT_USER TURN("user", "\"NEXT_TEXT\"")

typedef struct prober {
    const chat_format *format;
    const template_tree *tree;
    bool with_tools;       /* offer one, named "probe" */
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

/* Frees what the prober holds, and reports its fault. */
bool probe_finish(prober *probe, ingle_error *error);
