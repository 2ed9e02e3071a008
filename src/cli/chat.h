/* The interactive mode of `ingle run`. */
#pragma once

#include "cli/answer.h"

typedef struct chat_setup {
    const char *model_name;
    const char *system; /* or NULL */
    ingle_thinking thinking;
    bool raw; /* each entry is continued on its own, with no template */
} chat_setup;

/* Returns when the user leaves. Fails only if the chat cannot go on. */
bool chat_run(const answer_setup *answering, const chat_setup *setup, ingle_error *error);
