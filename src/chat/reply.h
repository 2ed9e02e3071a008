/* Generated tokens to text: whole characters, reasoning apart from the answer, stop strings. */
#pragma once

#include "tokenizer/tokenizer.h"

typedef struct chat_reply chat_reply;

typedef struct chat_reply_options {
    const tokenizer *vocabulary; /* must outlive the reply */
    bool is_chat;                /* otherwise a raw continuation, in which nothing is reasoning */
    bool in_reasoning;
    bool continues;           /* the prompt ends in mid-text, so whitespace at the start counts */
    const char *const *stops; /* copied; none is empty */
    size_t stop_count;
    /* Receives INGLE_EVENT_TEXT and INGLE_EVENT_REASONING pieces: valid UTF-8, never empty. */
    void (*emit)(void *user, ingle_event_kind kind, const char *text, size_t size);
    void *user;
} chat_reply_options;

typedef enum chat_reply_state {
    CHAT_REPLY_OPEN,
    CHAT_REPLY_STOPPED, /* a stop string has matched; nothing more is emitted */
    CHAT_REPLY_NO_MEMORY,
} chat_reply_state;

chat_reply *chat_reply_new(const chat_reply_options *options, ingle_error *error);
chat_reply_state chat_reply_add(chat_reply *reply, int32_t token);
/* Emits whatever was held back. */
chat_reply_state chat_reply_finish(chat_reply *reply);
void chat_reply_free(chat_reply *reply);
