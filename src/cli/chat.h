/* The interactive mode of `ingle run`. chat.c has its turns, and chat_commands.c its commands. */
#pragma once

#include "base/arena.h"
#include "cli/answer.h"
#include "cli/attachment.h"
#include "cli/model_flags.h"
#include "cli/sampling_flags.h"
#include "cli/transcript.h"

#include <sys/stat.h>

#define CHAT_BLANKS " \t\n"

/* A single answer is a chat of one message. Zero it, and set the first fields. */
typedef struct chat {
    model_settings loading; /* as the flags gave them */
    sampling_settings sampling;
    bool quiet;
    bool wants_raw; /* each entry is continued on its own, with no template */
    buffer schema;  /* of every answer, or empty */
    transcript past;
    attachments attached; /* for the next message */

    ingle_model *model; /* NULL if none could be loaded */
    const char *model_name;
    bool raw;
    json_object *taken_back; /* the last message, if it got no answer */
    struct stat own_file;    /* that holds this conversation, as it was left; or zeroed */
    arena texts;             /* that settings point to */
    bool leaving;
} chat;

/* Loads a model while there is none. */
bool chat_load_model(chat *self, const char *name, ingle_error *error);
/* The flags that describe one model apply only to the one that they came with. */
model_settings chat_model_settings(const chat *self, const char *name);
void chat_show_model(const chat *self);
/* Fails unless an image can be sent to the model. */
bool chat_check_media(const chat *self, size_t index, const char *path, ingle_error *error);
void chat_free(chat *self);

bool chat_answer_once(chat *self, const char *text, ingle_error *error);
/* Returns when the user leaves. Fails only if the chat cannot go on. */
bool chat_run(chat *self, ingle_error *error);

/* For commands. These show their own failures. */
void chat_say(chat *self, const char *text);
void chat_retry(chat *self);
/* Returns false if the entry is a message. */
bool chat_run_command(chat *self, buffer *entry);
