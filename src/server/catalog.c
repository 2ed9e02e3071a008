#include "server/catalog.h"

#include "base/buffer.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/model_files.h"
#include "base/system.h"
#include "server/log.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#ifdef __APPLE__
#define st_ctim st_ctimespec
#endif

#define SMALL_MODEL "shape:qwen3-0.6b"
#define HOST_SHARE 0.6 /* of its memory, as other programs need some */
#define CARD_SHARE 0.9

enum {
    SERVER_BYTES = 32000000,  /* the program and its libraries */
    LOADING_BYTES = 32000000, /* for each model: stacks, queues, and files that are being read */
    TOKENIZER_FACTOR = 4,     /* times the size of tokenizer.json, with a schema's index of it */
    REST_SECONDS = 2,         /* weights that changed more lately may be half written */
};

/* ---- The budget ------------------------------------------------------------------------------ */

bool catalog_make_rules(const ingle_model_options *options, uint64_t budget_bytes,
                        catalog_rules *rules, ingle_error *error) {
    ingle_model_options trial = *options;
    trial.max_model_len = 0;
    trial.kv_cache_bytes = 0;
    ingle_model_info info;
    if (!ingle_inspect(SMALL_MODEL, &trial, &info, error))
        return false;
    bool is_host = info.memory_is_limited || info.memory_bytes == system_memory_bytes();
    double usual = is_host ? HOST_SHARE : CARD_SHARE;
    double share = options->memory_utilization > 0 ? options->memory_utilization : usual;
    if (budget_bytes > info.memory_bytes)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "a memory budget of %s is more than the device's %s",
                         string_bytes(budget_bytes).text, string_bytes(info.memory_bytes).text);
    uint64_t bytes = budget_bytes ? budget_bytes : (uint64_t)(share * (double)info.memory_bytes);
    *rules = (catalog_rules){*options,
                             bytes,
                             bytes - MIN(bytes, SERVER_BYTES),
                             info.memory_is_free,
                             budget_bytes || options->memory_utilization > 0,
                             info.memory_is_limited};
#ifdef __GLIBC__
    /* Left to itself it raises this as large blocks are freed, and each thread then hoards them. */
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    mallopt(M_TRIM_THRESHOLD, 2 << 20);
#endif
    return true;
}

static struct stat examine(const char *folder, const char *name) {
    char path[CATALOG_PATH_BYTES + CATALOG_NAME_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    struct stat status;
    return stat(path, &status) == 0 ? status : (struct stat){0};
}

typedef struct weight_files {
    uint64_t bytes;
    time_t changed_at; /* the latest */
} weight_files;

static weight_files examine_weights(const char *folder) {
    weight_files all = {0};
    file_list files;
    file_list_open(folder, &files, NULL);
    for (size_t i = 0; i < files.count; i++) {
        if (!string_ends_with(files.names[i], ".safetensors"))
            continue;
        struct stat status = examine(folder, files.names[i]);
        all.bytes += (uint64_t)status.st_size;
        all.changed_at = MAX(all.changed_at, status.st_ctime);
    }
    file_list_close(&files);
    return all;
}

static bool refuse_size(const catalog_rules *rules, const ingle_model_info *info, uint64_t extra,
                        ingle_error *error) {
    return error_set(
        error, INGLE_ERROR_MEMORY, "it needs %s and a cache, which does not fit in %s of %s; %s",
        string_bytes(info->weight_bytes + info->scratch_bytes + extra).text,
        rules->is_strict ? "the budget" : "the device's memory",
        string_bytes(rules->is_strict ? rules->budget_bytes : info->memory_bytes).text,
        rules->is_strict ? "raise --memory-budget, or try --quantize 4" : "try --quantize 4");
}

static ingle_model_options options_of(const catalog_entry *self, const catalog_rules *rules) {
    ingle_model_options options = rules->options;
    options.max_model_len = self->max_model_len;
    options.memory_budget_bytes = self->budget_bytes;
    return options;
}

static bool inspect(const catalog_entry *self, const catalog_rules *rules, ingle_model_info *info,
                    ingle_error *error) {
    ingle_model_options options = options_of(self, rules);
    return ingle_inspect(self->folder, &options, info, error);
}

static bool inspect_alone(catalog_entry *self, const catalog_rules *rules, ingle_model_info *info,
                          ingle_error *error) {
    if (self->max_model_len && inspect(self, rules, info, NULL) && info->context > 0)
        return true;
    self->max_model_len = 0; /* the context that it then gets is shorter */
    return inspect(self, rules, info, error);
}

/* The library sizes it within the room. If that is too small, it may have the device to itself. */
static bool plan(catalog_entry *self, const catalog_rules *rules, bool hides_memory,
                 ingle_error *error) {
    uint64_t tokenizer_bytes = (uint64_t)examine(self->folder, "tokenizer.json").st_size;
    if (tokenizer_bytes == 0)
        return error_set(error, INGLE_ERROR_NOT_FOUND, "it has no tokenizer.json");
    uint64_t extra = LOADING_BYTES + TOKENIZER_FACTOR * tokenizer_bytes;
    if (rules->is_limited && !rules->is_strict)
        extra += examine_weights(self->folder).bytes;
    self->budget_bytes = rules->room_bytes > extra ? rules->room_bytes - extra : 1;
    self->max_model_len = rules->options.max_model_len;
    ingle_model_info info;
    if (!inspect(self, rules, &info, error))
        return false;
    self->max_model_len = MIN(self->max_model_len, info.trained_context);
    bool fits = info.context > 0 && info.total_bytes <= self->budget_bytes;
    bool gains_alone = info.context < self->max_model_len && !rules->options.kv_cache_bytes;
    if (rules->is_strict || (fits && !gains_alone)) {
        self->bytes = info.total_bytes + extra;
        self->context = fits ? info.context : 0;
    } else {
        self->bytes = rules->room_bytes;
        self->budget_bytes = 0;
        self->is_unsized = hides_memory;
        if (hides_memory)
            info.context = self->max_model_len ? self->max_model_len : info.trained_context;
        else if (!inspect_alone(self, rules, &info, error))
            return false;
        self->context = info.context;
    }
    return self->context > 0 || refuse_size(rules, &info, SERVER_BYTES + extra, error);
}

static void return_freed_memory(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

ingle_model *catalog_entry_load(const catalog_entry *self, const catalog_rules *rules,
                                ingle_error *error) {
    ingle_model_options options = options_of(self, rules);
    ingle_model *model = ingle_model_load(self->folder, &options, error);
    return_freed_memory();
    return model;
}

void catalog_entry_unload(ingle_model *model) {
    ingle_model_free(model);
    return_freed_memory();
}

/* ---- Scanning -------------------------------------------------------------------------------- */

/* No program can set a file's change time back, as some do its modification time. */
static uint64_t stamp(const char *folder, const char *name) {
    struct stat status = examine(folder, name);
    uint64_t file = hash_add((uint64_t)status.st_dev, (uint64_t)status.st_ino);
    if (!S_ISREG(status.st_mode))
        return file;
    file = hash_add(file, (uint64_t)status.st_size);
    return hash_add(hash_add(file, (uint64_t)status.st_ctim.tv_sec),
                    (uint64_t)status.st_ctim.tv_nsec);
}

static uint64_t find_version(const char *folder) {
    uint64_t version = stamp(folder, ".");
    file_list files;
    model_files_list(folder, MODEL_TEXT | MODEL_WEIGHTS, &files, NULL);
    for (size_t i = 0; i < files.count; i++)
        version = hash_add(version, stamp(folder, files.names[i]));
    file_list_close(&files);
    return version;
}

static uint64_t stamp_branch(const catalog_entry *self) {
    return self->is_link ? 0 : stamp(self->folder, "../../refs/main");
}

bool catalog_entry_is_intact(const catalog_entry *self) {
    return find_version(self->folder) == self->version;
}

bool catalog_entry_is_current(const catalog_entry *self) {
    return catalog_entry_is_intact(self) && stamp_branch(self) == self->branch_stamp;
}

bool catalog_entry_renew(catalog_entry *self) {
    self->version = find_version(self->folder);
    return llabs(time(NULL) - examine_weights(self->folder).changed_at) >= REST_SECONDS;
}

typedef struct scan {
    const catalog_rules *rules;
    const catalog *known;
    bool hides_memory; /* the loaded models keep one that runs alone from being sized */
    catalog *found;
    bool lacks_memory;
} scan;

static bool still_holds(const catalog_entry *old, const scan *self) {
    if (self->hides_memory && old->fault.status == INGLE_ERROR_MEMORY)
        return true;
    return old->is_unsized ? self->hides_memory : !old->is_doubted;
}

static void plan_if_new(catalog_entry *fresh, const scan *self) {
    const catalog_entry *old = catalog_find(self->known, fresh->name);
    uint64_t branch_stamp = stamp_branch(fresh);
    fresh->version = find_version(fresh->folder);
    fresh->created = examine(fresh->folder, "config.json").st_mtime;
    if (old && old->version == fresh->version && strcmp(old->folder, fresh->folder) == 0 &&
        still_holds(old, self)) {
        *fresh = *old;
    } else if (!plan(fresh, self->rules, self->hides_memory, &fresh->fault) &&
               !(old && strcmp(old->fault.message, fresh->fault.message) == 0)) {
        log_line(LOG_INFO, "%s is not offered: %s", fresh->name, fresh->fault.message);
    }
    fresh->branch_stamp = branch_stamp;
    fresh->is_doubted = false;
}

static void add_entry(void *argument, const ingle_cached_model *model) {
    scan *self = argument;
    catalog *found = self->found;
    if (!MEM_GROW(found->entries, found->capacity, found->count + 1)) {
        self->lacks_memory = true;
        return;
    }
    catalog_entry *fresh = &found->entries[found->count++];
    *fresh = (catalog_entry){.is_link = model->link != NULL};
    snprintf(fresh->name, sizeof fresh->name, "%s", model->id);
    snprintf(fresh->folder, sizeof fresh->folder, "%s", model->link ? model->link : model->folder);
    if (!model->complete)
        error_write(&fresh->fault, INGLE_ERROR_NOT_FOUND, "%s",
                    model->link ? "its folder holds no model now"
                                : "it is only partly downloaded; finish it with `ingle pull`");
    else if (!model->supported)
        error_write(&fresh->fault, INGLE_ERROR_UNSUPPORTED, "ingle does not run its family, '%s'",
                    model->family);
    else
        plan_if_new(fresh, self);
}

bool catalog_scan(const catalog_rules *rules, const catalog *known, bool holds_models,
                  catalog *found, ingle_error *error) {
    scan self = {rules, known, holds_models && rules->memory_is_free, found};
    if (ingle_list(add_entry, &self, error) && (!self.lacks_memory || error_memory(error)))
        return true;
    catalog_free(found);
    return false;
}

const catalog_entry *catalog_find(const catalog *self, const char *name) {
    for (size_t i = 0; i < self->count; i++)
        if (strcmp(self->entries[i].name, name) == 0)
            return &self->entries[i];
    return NULL;
}

void catalog_doubt(catalog *self, const char *name) {
    const catalog_entry *refused = catalog_find(self, name);
    if (refused && refused->fault.status)
        self->entries[refused - self->entries].is_doubted = true;
}

void catalog_copy_name(char name[CATALOG_NAME_BYTES], const char *text, size_t size) {
    size = MIN(size, CATALOG_NAME_BYTES - 1);
    for (size_t i = 0; i < size; i++)
        name[i] = (char)(text[i] ? text[i] : '?');
    name[size] = '\0';
}

void catalog_free(catalog *self) {
    free(self->entries);
    *self = (catalog){0};
}
