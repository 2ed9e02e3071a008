/* Images and audio that a request names by URL. They are fetched only from hosts that the server
 * was given, and then stand in the conversation as data: URLs. */
#pragma once

#include "server/fields.h"
#include "server/gate.h"

#include <stdatomic.h>

enum {
    MEDIA_MAX_BYTES = 128000000,       /* of one request's images, as often as it names them */
    MEDIA_MAX_HELD_BYTES = 2000000000, /* of all requests' */
    MEDIA_MAX_URL_BYTES = 16000,
    MEDIA_MAX_REDIRECTS = 5,
    MEDIA_MAX_SECONDS = 30, /* for all of a request's images */
};

/* Zeroed, it may fetch from nowhere. */
typedef struct media {
    const name_list *hosts; /* each item is hosts, with or without a port, between commas */
    /* By URL: null until it has been fetched, and then a data: URL or a failure. */
    json_object *images;
    bool is_wanted; /* a request could not be read until media_fetch has run */
    size_t bytes;
} media;

/* Replaces the URLs of the messages' `image_url` and `audio_url` parts. An error begins with the
 * part's place, as the library's do. If `is_wanted` has been set, it fails with no problem. */
bool media_resolve(media *self, const ingle_model_info *info, json_object *messages,
                   failure *problem);
/* Blocks for up to MEDIA_MAX_SECONDS. Fails only if the server lacks room. */
bool media_fetch(media *self, const atomic_bool *is_cancelled, failure *problem);
void media_free(media *self);

/* An `image_url` part with that URL; or with base64 `data`. NULL if memory runs out. */
json_object *media_part_of_url(json_object *url);
json_object *media_part_of_data(json_object *data);
/* An `audio_url` part with base64 `data`, or a URL. */
json_object *media_part_of_audio(json_object *data);
/* Of either kind, as the first bytes of base64 `data` tell. */
json_object *media_part_of_file(json_object *data);
