/* A conversation's images, from its messages to the tokens that stand for them.
 *
 * Each becomes a text part that holds a seal, which no message can know, and so goes wherever text
 * does as the turns are arranged. If it is still a part of its own then, in a role whose images the
 * template shows, the template gets an image part and writes its marker. Marker or seal is at last
 * replaced with the family's layout. */
#pragma once

#include "chat/format.h"
#include "models/vision/vision.h"

typedef struct chat_images {
    const chat_sight *sight;
    const ingle_conversation *conversation;
    char seal[24];
    struct chat_image {
        ingle_image given;
        buffer decoded;       /* from a message's text */
        size_t message, part; /* for errors; or SIZE_MAX, and its index in the conversation's */
        image *picture;
        bool is_placed;
    } * all;
    size_t count, capacity;
    size_t taken;   /* of the conversation's own */
    size_t *marked; /* in order, those for which the template writes a marker */
    size_t mark_count;
} chat_images;

/* The stages, in order. The first takes messages that have not been checked. */
bool images_take(chat_images *images, json_object *messages, ingle_error *error);
bool images_show(chat_images *images, const chat_format *format, const chat_template *template,
                 json_object *turns, ingle_error *error);
bool images_place(chat_images *images, chat_prompt *prompt, ingle_error *error);
void images_free(chat_images *images);

/* Puts where an image was given before the error, and fails. */
bool images_locate(const struct chat_image *at, ingle_error *error);
/* Reads the seal at the start of a text, and returns its size; or 0 if there is none. */
size_t images_read_seal(const chat_images *images, const char *text, size_t *index);
