/* The models that the local cache offers, and the memory that each will be given. Making the
 * rules, scanning, loading and unloading may take long. Nothing here downloads. */
#pragma once

#include "base/error.h"

enum { OFFER_NAME_BYTES = 256, OFFER_PATH_BYTES = 4096 };

typedef struct catalog_rules {
    ingle_model_options options;
    uint64_t budget_bytes; /* for the whole process */
    uint64_t room_bytes;   /* of that, for the models */
    bool is_strict;        /* the user set the budget, so not even a lone model may pass it */
} catalog_rules;

typedef struct offer {
    char name[OFFER_NAME_BYTES];
    char folder[OFFER_PATH_BYTES];
    uint64_t config_stamp; /* of config.json alone */
    uint64_t version;      /* changes with the folder, or with the files that define the model */
    uint64_t disk_bytes;
    int64_t created;   /* Unix time */
    ingle_error fault; /* why it cannot be served; if there is one, the rest is not set */
    int32_t window;
    int32_t max_model_len;
    uint64_t bytes;        /* of the room, with its cache full */
    uint64_t engine_bytes; /* of those, for weights, scratch space and cache; 0 if it runs alone */
    uint64_t cache_bytes;
} offer;

typedef struct catalog {
    offer *offers;
    size_t count, capacity;
} catalog;

/* A budget of 0 is chosen from the device's memory. Refuses options that would suit no model. */
bool catalog_make_rules(const ingle_model_options *options, uint64_t budget_bytes,
                        catalog_rules *rules, ingle_error *error);
/* Fills an empty catalog, and takes what has not changed from `known`. */
bool catalog_scan(const catalog_rules *rules, const catalog *known, catalog *found,
                  ingle_error *error);
/* NULL if there is none of that name. */
const offer *catalog_find(const catalog *self, const char *name);
void catalog_free(catalog *self);

/* Copies a client's text, such that one that is too long or holds a NUL is no model's name. */
void offer_copy_name(char name[OFFER_NAME_BYTES], const char *text, size_t size);
/* False if the model has been removed or replaced. It takes one system call. */
bool offer_is_current(const offer *self);
ingle_model *offer_load(const offer *self, const catalog_rules *rules, ingle_error *error);
/* Frees a model, and gives its memory back to the system. */
void offer_unload(ingle_model *model);
