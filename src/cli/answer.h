/* Shows one answer as it is made: its text on standard output, and the rest on standard error. */
#pragma once

#include "base/buffer.h"

/* Asked to continue a request whose context window has filled. Returning false cuts the answer
 * there. */
typedef bool answer_room_fn(void *user, ingle_request *request, int32_t answer_tokens);

typedef struct answer_setup {
    ingle_model *model;
    ingle_request_options options;
    bool quiet;                /* no figures */
    answer_room_fn *make_room; /* or NULL */
    void *user;
} answer_setup;

typedef enum answer_end { ANSWER_GIVEN, ANSWER_INTERRUPTED, ANSWER_FAILED } answer_end;

/* Appends the text that was shown to `text`, less any NUL, unless that is NULL. */
answer_end answer_prompt(const answer_setup *setup, const ingle_prompt *prompt, buffer *text,
                         ingle_error *error);

/* For ingle_model_options.on_step, so that a long prompt can show its progress. */
void answer_count_step(void *user, const ingle_step_report *report);

/* Continues a text without a template. */
answer_end answer_raw(const answer_setup *setup, const char *opening, ingle_error *error);
