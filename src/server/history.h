/* Gathers a protocol's blocks or items into the messages and tools of a conversation. What one side
 * says in a row makes one turn, since many templates need the sides to alternate.
 *
 * A client sends its history again with every request, so to refuse a part of it would end that
 * conversation for good. What the model cannot read leaves a note, unless it is the newest thing.
 */
#pragma once

#include "server/conversation.h"

typedef struct history_open_turn {
    const char *role; /* NULL if there is none; static */
    buffer text, reasoning;
    json_object *parts; /* NULL, or what comes before `text`, up to its last image */
    json_object *calls, *answered_id;
} history_open_turn;

/* Running out of memory is noted, and reported by history_close. */
typedef struct history {
    conversation *talk;
    history_open_turn turn;
    bool sees_images, hears_audio; /* the model does */
    bool in_question;              /* the user's newest message, not yet answered, is being read */
    /* Objects whose keys name tools. The first holds each one's latest definition. */
    json_object *known, *undescribed, *withdrawn;
    size_t searched_bytes; /* of names */
    bool failed;
} history;

history history_open(conversation *talk, const job *work, const char *field);
/* Ends the open turn and frees what it held. Call it after a failure too. */
bool history_close(history *self, failure *problem);

/* ---- Turns: history.c ------------------------------------------------------------------------ */

/* Goes on with the open turn if it has that role; otherwise begins one. */
void history_turn(history *self, const char *role);
void history_end_turn(history *self);
/* Begins the turn that holds the result of the call with that id. Without an id, it answers the
 * call that has just been made, or else is user text. `name`, of the tool, may be NULL. */
void history_result(history *self, json_object *id, const char *name);

/* These add a line to the open turn. */
void history_text(history *self, const char *text, size_t size);
void history_string(history *self, json_object *string);
void history_line(history *self, const char *format, ...) PRINTF_LIKE(2);
/* Whether an image belongs in the open turn. In a question it does, since the library can tell why
 * a model does not see. */
static inline bool history_takes_images(const history *self) {
    return self->sees_images || self->in_question;
}
/* Takes over an `image_url` or `audio_url` part, which was made from `source`. */
void history_part(history *self, json_object *part, json_object *source);
/* Says that something is left out. */
void history_gap(history *self);
/* The same for what is not text, but in a question that fails. */
bool history_media(history *self, const char *type, failure *problem);

/* These add to the assistant's turn. `id` may be NULL. It and `arguments` are shared. */
void history_reasoning(history *self, const char *text, size_t size);
void history_call(history *self, json_object *id, const char *name, json_object *arguments);

/* For this header's files. Each takes over `member` or `function`. */
void history_put(history *self, json_object *object, const char *key, json_object *member);
json_object *history_wrap(history *self, json_object *id, json_object *function);

/* ---- Tools: history_tools.c ------------------------------------------------------------------ */

typedef struct tool_definition {
    const char *name, *description; /* the second may be NULL */
    json_object *parameters;        /* shared, or NULL */
    bool is_strict;
    /* The template is not given it, so that to reveal it later leaves the prefix cached. */
    bool is_deferred;
} tool_definition;

/* Fills `description` and `is_strict`. */
bool history_read_tool(json_object *tool, tool_definition *definition, failure *problem);
void history_tool(history *self, const tool_definition *definition);
/* These tell of the change in a turn of that role, and do nothing for an unknown name. A deferred
 * tool is described the first time. */
void history_reveal_tool(history *self, const char *role, const char *name);
void history_withdraw_tool(history *self, const char *role, const char *name);
/* The same for each tool whose name begins so. `field` is to blame if there are too many. */
bool history_switch_tools(history *self, const char *role, const char *prefix, bool is_on,
                          const char *field, failure *problem);
/* For history_close. */
void history_close_tools(history *self);

/* ---- Items that only the API's maker knows how to show: history_foreign.c -------------------- */

/* These give the model the item's JSON, less its bookkeeping and whatever is sealed or binary. An
 * item that holds nothing else is skipped. */
void history_foreign(history *self, const char *role, json_object *item);
/* A call without a `call_id` holds its own result. */
void history_foreign_call(history *self, const char *name, json_object *item);
void history_foreign_result(history *self, json_object *id, json_object *item);
