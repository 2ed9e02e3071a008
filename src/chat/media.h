/* A conversation's images and audio, from its messages to the tokens that stand for them.
 *
 * Each becomes a text part that holds a seal, which no message can know, and so goes wherever text
 * does as the turns are arranged. If it is still a part of its own then, in a role whose media the
 * template shows, the template gets a part of its type and writes its marker. Marker or seal is at
 * last replaced with the family's layout. */
#pragma once

#include "chat/format.h"
#include "models/senses.h"

typedef struct chat_media {
    const chat_senses *model;
    const ingle_conversation *conversation;
    char seal[24];
    struct chat_item {
        medium kind;
        union {
            ingle_image image;
            ingle_audio audio;
        } given;
        buffer decoded;       /* from a message's text */
        size_t message, part; /* for errors; or SIZE_MAX, and its index in the conversation's */
        media_item *item;
        bool is_placed;
    } * all;
    size_t count, capacity;
    size_t counts[MEDIUM_COUNT];
    size_t taken[MEDIUM_COUNT];   /* of the conversation's own */
    size_t *marked[MEDIUM_COUNT]; /* in order, those for which the template writes a marker */
    size_t mark_counts[MEDIUM_COUNT];
} chat_media;

/* A medium's words. */
typedef struct medium_words {
    const char *type;  /* of the part that a template gets */
    const char *field; /* of ingle_conversation */
    const char *item, *items, *sense;
    const char *url_key, *example; /* of a data: URL */
    const char *note;
} medium_words;

extern const medium_words chat_media_words[MEDIUM_COUNT];

/* The stages, in order. The first takes messages that have not been checked. */
bool chat_media_take(chat_media *media, json_object *messages, ingle_error *error);
bool chat_media_show(chat_media *media, const chat_format *format, const chat_template *template,
                     json_object *turns, ingle_error *error);
bool chat_media_place(chat_media *media, chat_prompt *prompt, ingle_error *error);
void chat_media_free(chat_media *media);

/* Puts where an item was given before the error, and fails. */
bool chat_item_locate(const struct chat_item *at, ingle_error *error);
/* Reads the seal at the start of a text, and returns its size; or 0 if there is none. */
size_t chat_media_read_seal(const chat_media *media, const char *text, size_t *index);
