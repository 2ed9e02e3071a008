#include "server/catalog.h"

#include "base/buffer.h"
#include "base/gguf.h"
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
    LEAST_TOKENS = 2048,      /* of KV cache, for a model that makes room for others */
    TOKEN_STEP = 256,         /* to which a context that is cut is rounded */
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

static struct stat examine(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 ? status : (struct stat){0};
}

static struct stat examine_in(const char *folder, const char *name) {
    char path[CATALOG_PATH_BYTES + CATALOG_NAME_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return examine(path);
}

typedef struct weight_files {
    uint64_t bytes;
    time_t changed_at; /* the latest */
} weight_files;

static void add_weights(void *user, const char *path) {
    weight_files *all = user;
    struct stat status = examine(path);
    all->bytes += (uint64_t)status.st_size;
    all->changed_at = MAX(all->changed_at, status.st_ctime);
}

static weight_files examine_weights(const char *folder) {
    weight_files all = {0};
    model_files_visit(folder, MODEL_TENSORS, add_weights, &all);
    return all;
}

/* A GGUF holds the same vocabulary in about half the bytes of a tokenizer.json. */
static bool measure_tokenizer(const char *folder, uint64_t *bytes, ingle_error *error) {
    if (file_is_folder(folder))
        return (*bytes = (uint64_t)examine_in(folder, "tokenizer.json").st_size) ||
               (*bytes = 2 * (uint64_t)examine_in(folder, "vocab.txt").st_size) ||
               error_set(error, INGLE_ERROR_NOT_FOUND, "it has no tokenizer.json");
    gguf_file file;
    if (!gguf_open(folder, &file, error))
        return false;
    bool has_tokens = gguf_find(&file, "tokenizer.ggml.tokens") != NULL;
    *bytes = 2 * file.header_bytes;
    gguf_close(&file);
    return has_tokens || error_set(error, INGLE_ERROR_NOT_FOUND, "it has no vocabulary");
}

static const char *source_of(const catalog_entry *self) {
    return self->has_manifest ? self->pointer : self->folder;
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
    options.kv_cache_bytes = self->cache_bytes ? self->cache_bytes : options.kv_cache_bytes;
    return options;
}

static bool inspect(const catalog_entry *self, const catalog_rules *rules, ingle_model_info *info,
                    ingle_error *error) {
    ingle_model_options options = options_of(self, rules);
    return ingle_inspect(source_of(self), &options, info, error);
}

static bool inspect_alone(catalog_entry *self, const catalog_rules *rules, ingle_model_info *info,
                          ingle_error *error) {
    if (self->max_model_len && inspect(self, rules, info, NULL) && info->context > 0)
        return true;
    self->max_model_len = 0; /* the context that it then gets is shorter */
    return inspect(self, rules, info, error);
}

static uint64_t cache_bytes_of(const ingle_model_info *info) {
    return info->total_bytes - info->weight_bytes - info->scratch_bytes - info->vision_bytes;
}

/* Of its part of the room, with a KV cache for one conversation of so many tokens. */
static uint64_t bytes_for(const catalog_entry *self, int32_t tokens) {
    const ingle_model_info *info = &self->info;
    uint64_t full = cache_bytes_of(info);
    /* Layers with a sliding window keep every token of a context that is under twice as long. */
    uint64_t passed =
        tokens / 2 > info->window_tokens ? (uint64_t)(tokens - info->window_tokens) : 0;
    uint64_t cache = (uint64_t)tokens * info->cache_bytes_per_token -
                     passed * info->window_bytes_per_token + 2 * info->state_bytes;
    return self->bytes - (full - MIN(cache, full));
}

/* What the user has asked for is never cut. Whisper needs room for one window. */
static uint64_t find_least(const catalog_entry *self, const catalog_rules *rules) {
    const ingle_model_info *info = &self->info;
    if (!self->budget_bytes || rules->options.kv_cache_bytes || info->is_split)
        return self->bytes;
    if (info->purpose == INGLE_PURPOSE_TRANSCRIBE)
        return self->bytes - cache_bytes_of(info) +
               cache_bytes_of(info) / (uint64_t)MAX(info->sequences, 1);
    int32_t asked = self->max_model_len ? self->context : 0;
    return bytes_for(self, MAX(ROUND_UP(asked, TOKEN_STEP), LEAST_TOKENS));
}

uint64_t catalog_entry_least(const catalog_entry *self, int32_t tokens) {
    return tokens ? MAX(self->least_bytes, bytes_for(self, ROUND_UP(tokens, TOKEN_STEP)))
                  : self->least_bytes;
}

int32_t catalog_entry_context(const catalog_entry *self, uint64_t bytes) {
    int32_t tokens = ROUND_UP(self->context, TOKEN_STEP);
    while (tokens > LEAST_TOKENS && bytes_for(self, tokens) > bytes)
        tokens -= TOKEN_STEP;
    return MIN(tokens, self->context);
}

void catalog_entry_trim(catalog_entry *self, uint64_t bytes) {
    if (bytes >= self->bytes)
        return;
    self->max_model_len = self->context = catalog_entry_context(self, bytes);
    self->cache_bytes = cache_bytes_of(&self->info) - (self->bytes - bytes);
    self->bytes = bytes;
}

/* The library sizes it within the room. If that is too small, it may have the device to itself. */
static bool plan(catalog_entry *self, const catalog_rules *rules, bool hides_memory,
                 ingle_error *error) {
    uint64_t tokenizer_bytes;
    if (!measure_tokenizer(self->folder, &tokenizer_bytes, error))
        return false;
    uint64_t extra = LOADING_BYTES + TOKENIZER_FACTOR * tokenizer_bytes;
    if (rules->is_limited && !rules->is_strict)
        extra += examine_weights(self->folder).bytes;
    self->budget_bytes = rules->room_bytes > extra ? rules->room_bytes - extra : 1;
    self->max_model_len = rules->options.max_model_len;
    ingle_model_info info;
    if (!inspect(self, rules, &info, error))
        return false;
    self->max_model_len = MIN(self->max_model_len, info.trained_context);
    uint64_t bytes = info.total_bytes - info.host_bytes;
    bool fits = info.context > 0 && bytes <= self->budget_bytes;
    bool gains_alone =
        info.host_bytes || (info.context < self->max_model_len && !rules->options.kv_cache_bytes);
    if (rules->is_strict || (fits && !gains_alone)) {
        self->bytes = bytes + extra;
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
    self->info = info;
    self->least_bytes = find_least(self, rules);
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
    ingle_model *model = ingle_model_load(source_of(self), &options, error);
    return_freed_memory();
    return model;
}

ingle_model *catalog_entry_load_text(const catalog_entry *self, const catalog_rules *rules,
                                     ingle_error *error) {
    ingle_model_options options = {.tokenizer = rules->options.tokenizer,
                                   .chat_template = rules->options.chat_template,
                                   .text_only = true};
    return ingle_model_load(source_of(self), &options, error);
}

void catalog_entry_unload(ingle_model *model) {
    ingle_model_free(model);
    return_freed_memory();
}

/* ---- Scanning -------------------------------------------------------------------------------- */

/* No program can set a file's change time back, as some do its modification time. */
static uint64_t stamp(const char *path) {
    struct stat status = examine(path);
    uint64_t file = hash_add((uint64_t)status.st_dev, (uint64_t)status.st_ino);
    if (!S_ISREG(status.st_mode))
        return file;
    file = hash_add(file, (uint64_t)status.st_size);
    return hash_add(hash_add(file, (uint64_t)status.st_ctim.tv_sec),
                    (uint64_t)status.st_ctim.tv_nsec);
}

static void add_stamp(void *version, const char *path) {
    *(uint64_t *)version = hash_add(*(uint64_t *)version, stamp(path));
}

static uint64_t find_version(const catalog_entry *self) {
    uint64_t version = stamp(source_of(self));
    model_files_visit(self->folder, MODEL_TEXT | MODEL_WEIGHTS, add_stamp, &version);
    return version;
}

bool catalog_entry_is_intact(const catalog_entry *self) {
    return find_version(self) == self->version;
}

bool catalog_entry_is_current(const catalog_entry *self) {
    return catalog_entry_is_intact(self) && stamp(self->pointer) == self->pointer_stamp;
}

bool catalog_entry_renew(catalog_entry *self) {
    self->version = find_version(self);
    return llabs(time(NULL) - examine_weights(self->folder).changed_at) >= REST_SECONDS;
}

/* Only its name leads again to the settings of one of Ollama's, whose files are named by hashes. */
void catalog_entry_adopt(catalog_entry *self, const ingle_model *model, const char *source) {
    self->info = *ingle_model_describe(model);
    const char *folder = self->info.folder;
    snprintf(self->folder, sizeof self->folder, "%s", folder ? folder : "");
    self->has_manifest = source && (!folder || strstr(folder, "/blobs/sha256-"));
    snprintf(self->pointer, sizeof self->pointer, "%s", self->has_manifest ? source : "");
    self->context = self->info.context;
    self->disk_bytes = folder ? examine_weights(folder).bytes : 0;
    self->info.folder = NULL;
    self->info.loras = NULL;
    self->version = find_version(self);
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
    fresh->pointer_stamp = stamp(fresh->pointer);
    fresh->version = find_version(fresh);
    fresh->created = (file_is_folder(fresh->folder) ? examine_in(fresh->folder, "config.json")
                                                    : examine(fresh->folder))
                         .st_mtime;
    if (old && old->version == fresh->version && strcmp(old->folder, fresh->folder) == 0 &&
        strcmp(old->pointer, fresh->pointer) == 0 && still_holds(old, self)) {
        uint64_t pointer_stamp = fresh->pointer_stamp;
        *fresh = *old;
        fresh->pointer_stamp = pointer_stamp;
    } else if (!plan(fresh, self->rules, self->hides_memory, &fresh->fault) &&
               !(old && strcmp(old->fault.message, fresh->fault.message) == 0)) {
        log_line(LOG_INFO, "%s is not offered: %s", fresh->name, fresh->fault.message);
    }
    fresh->is_doubted = false;
}

/* A linked folder is read through its link, so that a new target shows as a new version. */
static void locate(catalog_entry *fresh, const ingle_cached_model *model) {
    const char *folder = model->link && file_is_folder(model->link) ? model->link : model->folder;
    const char *snapshots = NULL, *pointer = model->link ? model->link : model->manifest;
    for (const char *at = folder; (at = strstr(at, "/snapshots/")); at++)
        snapshots = at;
    snprintf(fresh->folder, sizeof fresh->folder, "%s", folder);
    if (pointer)
        snprintf(fresh->pointer, sizeof fresh->pointer, "%s", pointer);
    else if (snapshots)
        snprintf(fresh->pointer, sizeof fresh->pointer, "%.*s/refs/main", (int)(snapshots - folder),
                 folder);
    fresh->has_manifest = model->manifest != NULL;
}

static void copy_listing(catalog_entry *fresh, const ingle_cached_model *model) {
    memset(fresh->aliases, 0, sizeof fresh->aliases);
    for (size_t i = 0, at = 0; i < model->alias_count; i++) {
        size_t size = strlen(model->aliases[i]) + 1;
        if (at + size >= sizeof fresh->aliases)
            continue;
        memcpy(fresh->aliases + at, model->aliases[i], size);
        at += size;
    }
    snprintf(fresh->tool, sizeof fresh->tool, "%s", model->tool ? model->tool : "");
    fresh->is_linked = model->link != NULL;
    fresh->disk_bytes = model->bytes;
}

static void add_entry(void *argument, const ingle_cached_model *model) {
    scan *self = argument;
    catalog *found = self->found;
    if (!MEM_GROW(found->entries, found->capacity, found->count + 1)) {
        self->lacks_memory = true;
        return;
    }
    catalog_entry *fresh = &found->entries[found->count++];
    *fresh = (catalog_entry){0};
    snprintf(fresh->name, sizeof fresh->name, "%s", model->id);
    locate(fresh, model);
    if (model->fault)
        error_write(&fresh->fault, INGLE_ERROR_UNSUPPORTED, "%s", model->fault);
    else if (!model->complete && model->tool)
        error_write(&fresh->fault, INGLE_ERROR_NOT_FOUND, "%s has only a part of it", model->tool);
    else if (!model->complete)
        error_write(&fresh->fault, INGLE_ERROR_NOT_FOUND, "%s",
                    model->link ? "its folder holds no model now"
                                : "it is only partly downloaded; finish it with `ingle pull`");
    else if (!model->supported)
        error_write(&fresh->fault, INGLE_ERROR_UNSUPPORTED, "ingle does not run its family, '%s'",
                    model->family);
    else
        plan_if_new(fresh, self);
    copy_listing(fresh, model);
}

bool catalog_scan(const catalog_rules *rules, const catalog *known, bool holds_models,
                  catalog *found, ingle_error *error) {
    scan self = {rules, known, holds_models && rules->memory_is_free, found};
    if (ingle_list(add_entry, &self, error) && (!self.lacks_memory || error_memory(error)))
        return true;
    catalog_free(found);
    return false;
}

void catalog_free(catalog *self) {
    free(self->entries);
    *self = (catalog){0};
}
