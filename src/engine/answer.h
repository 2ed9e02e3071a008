/* A request, as the engine's thread works on it. */
#pragma once

#include "chat/reply.h"
#include "engine/events.h"
#include "engine/grammar_matcher.h"

/* For a row whose biases are not those of the whole answer. */
typedef struct row_settings {
    ingle_sampling sampling;
    bias_list biases;
} row_settings;

struct ingle_request {
    engine_task task;
    const request_rules *rules;
    ingle_request_options options; /* without what points to the caller's memory */
    bias_list biases;              /* the options' and the checkpoint's constant ones */
    model_biases bad_words;
    uint32_t *allowed; /* NULL, or a mask for every row that samples */
    int32_t *stop_tokens;
    row_settings rows[1 + SPECULATION_MAX_DRAFTS]; /* of the present step */
    chat_reply *reply;                             /* NULL if there is no text to make */
    grammar_matcher *matcher;                      /* NULL if nothing binds the answer */
    ingle_grammar *compiled;                       /* for both of those */
    pooling_state embedding;

    int32_t answer_start;   /* in the sequence */
    int32_t dropped_tokens; /* by request_continue; counted so that no noise is drawn twice */
    bool is_counted;        /* its prompt is in the engine's totals */
    bool context_is_full;
    bool lacks_memory; /* for a row's biases */
    double submitted_at;
    ingle_usage usage;

    /* What has been read of a step's results, without the lock, and has yet to be acted on. */
    struct {
        event_queue events;
        int32_t tokens, last_token;
        int32_t unread; /* events that the owner had, when the step was planned */
        bool fills_context;
        bool spoils_drafts; /* by forcing a token */
        ingle_finish finish;
    } news;

    event_queue events;
    ingle_event finish; /* apart from the queue, so that finishing needs no memory */
    ingle_error error;
    bool finish_taken;
};

extern const engine_task_type answer_task_type;

/* For chat_reply_options. */
void answer_emit(void *request, const ingle_event *event);
