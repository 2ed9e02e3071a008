/* A model's adapters: checking their names, fetching their files, and picking one. */
#pragma once

#include "base/arena.h"
#include "models/model.h"

/* The options' adapters, with local paths. A zeroed list is empty. */
typedef struct lora_list {
    ingle_lora *items;
    size_t count;
    arena memory;
} lora_list;

bool loras_check(const ingle_model_options *options, ingle_error *error);

/* Fills an empty list, downloading what the cache lacks. Free it even if this fails. */
bool loras_fetch(lora_list *self, const ingle_model_options *options, ingle_error *error);
/* The same, for work that cannot pick an adapter, and so refuses any that has a name. */
bool loras_fetch_one(lora_list *self, const ingle_model_options *options, ingle_error *error);
void loras_free(lora_list *self);

/* `settings`, with the list's adapters. */
model_options loras_apply(const lora_list *self, model_options settings);

/* Finds the number that steps know an adapter by. `name` may be NULL. */
bool loras_pick(const lora_list *self, const char *name, int32_t *number, ingle_error *error);
