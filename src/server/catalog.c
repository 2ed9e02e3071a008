#include "server/catalog.h"

#include "base/buffer.h"
#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"
#include "server/log.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#define SMALL_MODEL "shape:qwen3-0.6b"
#define HOST_SHARE 0.6 /* of its memory, as other programs need some */
#define CARD_SHARE 0.9

enum {
    SERVER_BYTES = 32000000,  /* the program and its libraries */
    LOADING_BYTES = 32000000, /* for each model: stacks, queues, and files that are being read */
    TOKENIZER_FACTOR = 4,     /* times the size of tokenizer.json, with a schema's index of it */
    USUAL_WINDOW = 32768,
    USUAL_PAGE = 16,
    CACHE_DIVISOR = 4, /* a cache may take this part of what its model leaves */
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
    double usual = info.memory_bytes == system_memory_bytes() ? HOST_SHARE : CARD_SHARE;
    double share = options->memory_utilization > 0 ? options->memory_utilization : usual;
    if (budget_bytes > info.memory_bytes)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "a memory budget of %s is more than the device's %s",
                         string_bytes(budget_bytes).text, string_bytes(info.memory_bytes).text);
    uint64_t bytes = budget_bytes ? budget_bytes : (uint64_t)(share * (double)info.memory_bytes);
    *rules = (catalog_rules){*options, bytes, bytes - MIN(bytes, SERVER_BYTES),
                             budget_bytes || options->memory_utilization > 0};
#ifdef __GLIBC__
    /* Left to itself it raises this as large blocks are freed, and each thread then hoards them. */
    mallopt(M_MMAP_THRESHOLD, 1 << 20);
    mallopt(M_TRIM_THRESHOLD, 2 << 20);
#endif
    return true;
}

/* Has the library keep weights, scratch space and cache within `bytes`. A card's memory is what is
 * free, so it has to be asked for each time. */
static bool confine(const offer *self, uint64_t bytes, ingle_model_options *options,
                    ingle_error *error) {
    ingle_model_info info;
    if (!ingle_inspect(self->folder, options, &info, error))
        return false;
    options->memory_utilization = MIN((double)(bytes + 1) / (double)info.memory_bytes, 1);
    return true;
}

static bool choose_options(const offer *self, const catalog_rules *rules,
                           ingle_model_options *options, ingle_error *error) {
    *options = rules->options;
    options->max_model_len = self->max_model_len;
    if (!self->engine_bytes)
        return true;
    options->kv_cache_bytes = self->cache_bytes;
    return confine(self, self->engine_bytes, options, error);
}

/* It depends on nothing else that is loaded, so a model's window is always the same. */
static uint64_t choose_cache(const offer *self, const catalog_rules *rules,
                             const ingle_model_info *info, uint64_t spare) {
    if (rules->options.kv_cache_bytes)
        return MIN(rules->options.kv_cache_bytes, spare);
    int64_t window = self->max_model_len ? self->max_model_len : info->trained_context;
    int64_t wanted = self->max_model_len ? window : MIN(window, USUAL_WINDOW);
    int64_t page = rules->options.page_size ? rules->options.page_size : USUAL_PAGE;
    int64_t whole_pages = ROUND_UP(wanted, page);
    double per_token = (double)info->cache_bytes_per_token;
    double snapshots = 2 * (double)info->state_bytes; /* where a conversation can resume */
    double least = (double)whole_pages * per_token + snapshots;
    double useful = MAX(info->sequences, 2) * ((double)window * per_token + snapshots);
    return (uint64_t)MIN(MAX(least, MIN((double)spare / CACHE_DIVISOR, useful)), (double)spare);
}

static struct stat examine(const char *folder, const char *name) {
    char path[OFFER_PATH_BYTES + OFFER_NAME_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    struct stat status;
    return stat(path, &status) == 0 ? status : (struct stat){0};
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

static bool plan(offer *self, const catalog_rules *rules, ingle_error *error) {
    uint64_t tokenizer_bytes = (uint64_t)examine(self->folder, "tokenizer.json").st_size;
    if (tokenizer_bytes == 0)
        return error_set(error, INGLE_ERROR_NOT_FOUND, "it has no tokenizer.json");
    uint64_t extra = LOADING_BYTES + TOKENIZER_FACTOR * tokenizer_bytes;
    uint64_t room = rules->room_bytes - MIN(rules->room_bytes, extra);
    ingle_model_options options = rules->options;
    options.max_model_len = 0;
    ingle_model_info info;
    if (!confine(self, room, &options, error) ||
        !ingle_inspect(self->folder, &options, &info, error))
        return false;
    self->max_model_len = MIN(rules->options.max_model_len, info.trained_context);
    uint64_t fixed = info.weight_bytes + info.scratch_bytes;
    if (info.context > 0 && info.context >= self->max_model_len && fixed < room) {
        self->cache_bytes = choose_cache(self, rules, &info, room - fixed);
        self->engine_bytes = fixed + self->cache_bytes;
    } else if (rules->is_strict) {
        return refuse_size(rules, &info, SERVER_BYTES + extra, error);
    }
    self->bytes = self->engine_bytes ? self->engine_bytes + extra : rules->room_bytes;
    if (!choose_options(self, rules, &options, error) ||
        !ingle_inspect(self->folder, &options, &info, error))
        return false;
    self->window = info.context;
    return self->window > 0 || refuse_size(rules, &info, SERVER_BYTES + extra, error);
}

static void return_freed_memory(void) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

ingle_model *offer_load(const offer *self, const catalog_rules *rules, ingle_error *error) {
    ingle_model_options options;
    ingle_model *model = choose_options(self, rules, &options, error)
                             ? ingle_model_load(self->folder, &options, error)
                             : NULL;
    return_freed_memory();
    return model;
}

void offer_unload(ingle_model *model) {
    ingle_model_free(model);
    return_freed_memory();
}

/* ---- Scanning -------------------------------------------------------------------------------- */

static uint64_t stamp(const char *folder, const char *name) {
    struct stat status = examine(folder, name);
    uint64_t file = hash_add((uint64_t)status.st_dev, (uint64_t)status.st_ino);
    return hash_add(hash_add(file, (uint64_t)status.st_mtime), (uint64_t)status.st_size);
}

bool offer_is_current(const offer *self) {
    return stamp(self->folder, "config.json") == self->config_stamp;
}

static void identify(offer *self) {
    static const char *const files[] = {"generation_config.json", "tokenizer.json",
                                        "tokenizer_config.json",  "chat_template.jinja",
                                        "model.safetensors",      "model.safetensors.index.json"};
    self->config_stamp = stamp(self->folder, "config.json");
    self->created = examine(self->folder, "config.json").st_mtime;
    self->version = hash_add(self->config_stamp, (uint64_t)examine(self->folder, ".").st_ino);
    for (size_t i = 0; i < COUNT_OF(files); i++)
        self->version = hash_add(self->version, stamp(self->folder, files[i]));
}

typedef struct scan {
    const catalog_rules *rules;
    const catalog *known;
    catalog *found;
    bool lacks_memory;
} scan;

/* One that was refused gets another try if any file has grown, as while it is being copied. */
static void plan_if_new(offer *fresh, const scan *self) {
    const offer *old = catalog_find(self->known, fresh->name);
    identify(fresh);
    if (old && old->version == fresh->version &&
        (!old->fault.status || old->disk_bytes == fresh->disk_bytes))
        *fresh = *old;
    else if (!plan(fresh, self->rules, &fresh->fault))
        log_line(LOG_INFO, "%s is not offered: %s", fresh->name, fresh->fault.message);
}

static void add_offer(void *argument, const ingle_cached_model *model) {
    scan *self = argument;
    catalog *found = self->found;
    if (!MEM_GROW(found->offers, found->capacity, found->count + 1)) {
        self->lacks_memory = true;
        return;
    }
    offer *fresh = &found->offers[found->count++];
    *fresh = (offer){.disk_bytes = model->bytes};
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

bool catalog_scan(const catalog_rules *rules, const catalog *known, catalog *found,
                  ingle_error *error) {
    scan self = {rules, known, found};
    if (ingle_list(add_offer, &self, error) && (!self.lacks_memory || error_memory(error)))
        return true;
    catalog_free(found);
    return false;
}

const offer *catalog_find(const catalog *self, const char *name) {
    for (size_t i = 0; i < self->count; i++)
        if (strcmp(self->offers[i].name, name) == 0)
            return &self->offers[i];
    return NULL;
}

void offer_copy_name(char name[OFFER_NAME_BYTES], const char *text, size_t size) {
    size = MIN(size, OFFER_NAME_BYTES - 1);
    for (size_t i = 0; i < size; i++)
        name[i] = (char)(text[i] ? text[i] : '?');
    name[size] = '\0';
}

void catalog_free(catalog *self) {
    free(self->offers);
    *self = (catalog){0};
}
