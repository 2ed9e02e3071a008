#include "api/loras.h"

#include "api/fetching.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/utf8.h"

#include <strings.h>

enum { NAMES_SHOWN = 8 };

static bool check_name(const char *name, ingle_error *error) {
    size_t size = strnlen(name, INGLE_MAX_LORA_NAME_BYTES + 1);
    bool is_plain = utf8_valid_size(name, size) == size;
    for (size_t i = 0; i < size; i++)
        is_plain &= (unsigned char)name[i] >= ' ';
    if (size > INGLE_MAX_LORA_NAME_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "an adapter's name is limited to %d bytes",
                         INGLE_MAX_LORA_NAME_BYTES);
    return (size && is_plain) ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "an adapter's name must be UTF-8 with no control character, and not empty");
}

static bool check_apart(const char *name, const char *other, ingle_error *error) {
    if (!name && !other)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "only one adapter can serve every request; name the others");
    return !name || !other || strcasecmp(name, other) != 0 ||
           error_set(error, INGLE_ERROR_ARGUMENT, "two adapters are named \"%s\"", name);
}

bool loras_check(const ingle_model_options *options, ingle_error *error) {
    const ingle_lora *loras = options->loras;
    if (options->lora_count > INGLE_MAX_LORAS)
        return error_set(error, INGLE_ERROR_LIMIT, "a model is limited to %d adapters, not %zu",
                         INGLE_MAX_LORAS, options->lora_count);
    for (size_t i = 0; i < options->lora_count; i++) {
        if (!loras || !loras[i].path || !*loras[i].path)
            return error_set(error, INGLE_ERROR_ARGUMENT, "an adapter needs a path");
        if (loras[i].name && !check_name(loras[i].name, error))
            return false;
        for (size_t other = 0; other < i; other++)
            if (!check_apart(loras[i].name, loras[other].name, error))
                return false;
    }
    return true;
}

static bool fetch(lora_list *self, ingle_lora asked, const ingle_model_options *options,
                  ingle_error *error) {
    char *path = fetching_resolve(asked.path, options, FETCH_ADAPTER, error);
    if (!path)
        return error_prefix(error, "cannot use the adapter %.300s", asked.path);
    ingle_lora *own = &self->items[self->count++];
    own->path = arena_string(&self->memory, path, strlen(path));
    own->name = asked.name ? arena_string(&self->memory, asked.name, strlen(asked.name)) : NULL;
    free(path);
    return (own->path && (own->name || !asked.name)) || error_memory(error);
}

bool loras_fetch(lora_list *self, const ingle_model_options *options, ingle_error *error) {
    bool ok =
        !options->lora_count ||
        (self->items = arena_array(&self->memory, options->lora_count, sizeof *self->items)) ||
        error_memory(error);
    for (size_t i = 0; ok && i < options->lora_count; i++)
        ok = fetch(self, options->loras[i], options, error);
    return ok;
}

bool loras_fetch_one(lora_list *self, const ingle_model_options *options, ingle_error *error) {
    for (size_t i = 0; i < options->lora_count; i++)
        if (options->loras[i].name)
            return error_set(error, INGLE_ERROR_ARGUMENT,
                             "nothing here picks the adapter \"%s\"; give one, with no name",
                             options->loras[i].name);
    return loras_fetch(self, options, error);
}

void loras_free(lora_list *self) {
    arena_free(&self->memory);
    *self = (lora_list){0};
}

model_options loras_apply(const lora_list *self, model_options settings) {
    settings.loras = self->items;
    settings.lora_count = self->count;
    return settings;
}

static bool refuse_name(const lora_list *self, const char *name, ingle_error *error) {
    buffer choices = {0};
    for (size_t i = 0, shown = 0; i < self->count && shown <= NAMES_SHOWN; i++)
        if (self->items[i].name) {
            buffer_add_string(&choices, shown ? ", " : "there are: ");
            buffer_add_string(&choices, shown++ < NAMES_SHOWN ? self->items[i].name : "...");
        }
    error_write(error, INGLE_ERROR_NOT_FOUND, "there is no adapter \"%.200s\"; %s", name,
                choices.size ? buffer_string(&choices) : "the model was loaded with none by name");
    buffer_free(&choices);
    return false;
}

bool loras_pick(const lora_list *self, const char *name, int32_t *number, ingle_error *error) {
    *number = 0;
    for (size_t i = 0; name && !*number && i < self->count; i++)
        if (self->items[i].name && strcasecmp(self->items[i].name, name) == 0)
            *number = (int32_t)i + 1;
    return !name || *number || refuse_name(self, name, error);
}
