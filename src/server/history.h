/* Gathers a dialect's blocks or items into the messages and tools of a conversation. What one side
 * says in a row makes one turn, since many templates need the sides to alternate. */
#pragma once

#include "server/conversation.h"

/* Running out of memory is noted, and reported by history_close. */
typedef struct history {
    conversation *talk;
    const char *role; /* of the open turn, or NULL; static */
    buffer text, reasoning;
    json_object *calls, *answered_id;
    bool failed;
} history;

history history_open(conversation *talk, const char *field);
/* Ends the open turn and frees what it held. Call it after a failure too. */
bool history_close(history *self, failure *problem);

/* Goes on with the open turn if it has that role; otherwise begins one. */
void history_turn(history *self, const char *role);
void history_end_turn(history *self);
/* Begins the turn that holds the result of the call with that id. */
void history_result(history *self, json_object *id);

/* These add a line to the open turn. */
void history_text(history *self, const char *text, size_t size);
void history_string(history *self, json_object *string);
/* In a tool's result, something that is not text leaves a note; elsewhere it fails. */
bool history_media(history *self, const char *type, failure *problem);

/* These add to the assistant's turn. `arguments`, a string or an object, is shared. */
void history_reasoning(history *self, const char *text, size_t size);
void history_call(history *self, json_object *id, const char *name, json_object *arguments);

/* Offers a function that `tool` describes. `parameters` is shared, and may be NULL. */
bool history_tool(history *self, json_object *tool, const char *name, json_object *parameters,
                  failure *problem);
/* Keeps the tool that was just offered from the model, until it is revealed. */
void history_defer_tool(history *self, const char *name);
/* Describes a deferred tool in the open turn, the first time. Otherwise it adds only the name. */
void history_reveal_tool(history *self, const char *name);
