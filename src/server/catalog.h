/* The models that the local cache offers, and the memory that each will be given. Making the
 * rules, scanning, loading and unloading may take long. Nothing here downloads. */
#pragma once

#include "base/error.h"

enum { CATALOG_NAME_BYTES = 256, CATALOG_PATH_BYTES = 4096 };

typedef struct catalog_rules {
    ingle_model_options options;
    uint64_t budget_bytes; /* for the whole process */
    uint64_t room_bytes;   /* of that, for the models */
    bool memory_is_free;   /* the device tells only of what the loaded models leave */
    bool is_strict;        /* the user set the budget, so not even a lone model may pass it */
    bool is_limited;       /* by what the process may reserve, which mapped files count towards */
} catalog_rules;

typedef struct catalog_entry {
    char name[CATALOG_NAME_BYTES];
    char aliases[4 * CATALOG_NAME_BYTES]; /* each ends in a NUL, and the last is empty */
    char folder[CATALOG_PATH_BYTES];      /* or a GGUF file */
    /* Empty, or the file that leads from its name to that: a link, a ref or Ollama's manifest. */
    char pointer[CATALOG_PATH_BYTES];
    bool has_manifest;
    char tool[16]; /* whose it is; empty if it is the cache's own */
    bool is_linked;
    uint64_t disk_bytes;
    uint64_t version;       /* changes with the folder, or with the files that define the model */
    uint64_t pointer_stamp; /* changes when the name may have come to mean other files */
    int64_t created;        /* Unix time */
    bool is_doubted;        /* the next scan is to try again what `fault` refused */
    ingle_error fault;      /* why it cannot be served; if there is one, the rest is not set */
    /* It runs alone, and the memory that it will find is not known until no other is loaded. Its
     * context is an upper limit until then. */
    bool is_unsized;
    ingle_model_info info; /* with none of its pointers */
    int32_t context;
    int32_t max_model_len;
    uint64_t budget_bytes; /* for the library; 0 if it runs alone */
    uint64_t bytes;        /* of the room, with its KV cache full */
    uint64_t least_bytes;  /* that it can do with, beside other models */
    uint64_t cache_bytes;  /* 0, unless it has been trimmed */
} catalog_entry;

typedef struct catalog {
    catalog_entry *entries;
    size_t count, capacity;
} catalog;

/* A budget of 0 is chosen from the device's memory. Refuses options that would suit no model. */
bool catalog_make_rules(const ingle_model_options *options, uint64_t budget_bytes,
                        catalog_rules *rules, ingle_error *error);
/* Fills an empty catalog, and takes what has not changed from `known`. Unless `holds_models`, none
 * may be loaded before it returns. */
bool catalog_scan(const catalog_rules *rules, const catalog *known, bool holds_models,
                  catalog *found, ingle_error *error);
/* Has the next scan try a model that was refused, as the cause may not lie in its files. */
void catalog_doubt(catalog *self, const char *name);
/* NULL if there is none of that name. */
const catalog_entry *catalog_find(const catalog *self, const char *name);
/* The same; or else a quantization or another tool's model that answers to the name as it would for
 * --model: in another letter case, after "hf.co/", or by an alias. Any may be given after "hf.co/"
 * and before ":latest", as Ollama's clients do. */
const catalog_entry *catalog_match(const catalog *self, const char *name);
void catalog_free(catalog *self);

/* Copies a client's text, such that one that is too long or holds a NUL is no model's name. */
void catalog_copy_name(char name[CATALOG_NAME_BYTES], const char *text, size_t size);
/* False if its files have been removed, replaced or changed. It opens none of them. */
bool catalog_entry_is_intact(const catalog_entry *self);
/* Also false if a newer revision may have been pulled. */
bool catalog_entry_is_current(const catalog_entry *self);
/* Takes the version that its folder has now, unless someone may still be writing its weights. */
bool catalog_entry_renew(catalog_entry *self);
/* Its `least_bytes`, or more if a context of so many tokens takes more. */
uint64_t catalog_entry_least(const catalog_entry *self, int32_t tokens);
/* The context that it has in so many bytes of the room, which are no fewer than its least. */
int32_t catalog_entry_context(const catalog_entry *self, uint64_t bytes);
/* Makes its KV cache so much smaller that it takes only those. */
void catalog_entry_trim(catalog_entry *self, uint64_t bytes);
ingle_model *catalog_entry_load(const catalog_entry *self, const catalog_rules *rules,
                                ingle_error *error);
/* The same without its weights. */
ingle_model *catalog_entry_load_text(const catalog_entry *self, const catalog_rules *rules,
                                     ingle_error *error);
/* Describes a model that was loaded from `source`, in a zeroed entry. */
void catalog_entry_adopt(catalog_entry *self, const ingle_model *model, const char *source);
/* Frees a model, and gives its memory back to the system. */
void catalog_entry_unload(ingle_model *model);
