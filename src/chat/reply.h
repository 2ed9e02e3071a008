/* Generated tokens to events: whole characters, reasoning and calls apart from the answer, stop
 * strings, and the thinking budget. */
#pragma once

#include "base/json.h"
#include "chat/syntax.h"
#include "tokenizer/tokenizer.h"

typedef struct chat_reply chat_reply;

typedef struct chat_reply_options {
    const tokenizer *vocabulary; /* must outlive the reply */
    bool is_chat;                /* otherwise a raw continuation, which is all text */
    bool in_reasoning;
    bool continues;           /* the prompt ends in mid-text, so whitespace at the start counts */
    const char *const *stops; /* copied; none is empty */
    size_t stop_count;
    chat_syntax syntax;
    /* Must outlive the reply. Calls are read only if it lists a tool, and max_calls is not 0. */
    const json_object *tools;
    int32_t max_calls;       /* negative: any number */
    int32_t thinking_budget; /* 0: none */
    /* Receives TEXT, REASONING and the CALL events. Their text is borrowed, and not terminated. */
    void (*emit)(void *user, const ingle_event *event);
    void *user;
    bool is_json;       /* the answer's text is held to a schema, or to a regular expression */
    int32_t min_tokens; /* a stop string that ends within the first so many tokens is plain text */
    bool is_forced;     /* the answer is held to calls */
} chat_reply_options;

/* Nothing more is emitted once a reply is no longer open. */
typedef enum chat_reply_state {
    CHAT_REPLY_OPEN,
    CHAT_REPLY_STOPPED, /* a stop string has matched */
    CHAT_REPLY_CALLED,  /* it has made max_calls, or has ended with calls that are all whole */
    CHAT_REPLY_NO_MEMORY,
} chat_reply_state;

chat_reply *chat_reply_new(const chat_reply_options *options, ingle_error *error);
chat_reply_state chat_reply_add(chat_reply *reply, int32_t token);
/* The token that must be added next, to end reasoning that has spent its budget; or -1. */
int32_t chat_reply_forced_token(const chat_reply *reply);
/* Emits whatever was held back. `has_ended`: the model ended its turn itself. */
chat_reply_state chat_reply_finish(chat_reply *reply, bool has_ended);
/* Which stop string has matched, once one has. */
int32_t chat_reply_stop_index(const chat_reply *reply);
void chat_reply_free(chat_reply *reply);
