/* The adapters of a checkpoint, and what they do to its weights as those are bound: put whole
 * tensors in their place, and if asked, merge their products into them. */
#pragma once

#include "checkpoint/lora/adapter.h"
#include "checkpoint/lora/use.h"

typedef struct adapter_set {
    checkpoint *source;
    const ingle_lora *loras;
    lora_adapter *adapters; /* one for each of those */
    size_t count;
    lora_use use;
    const weight *embedding; /* as a tied head would have it, were nothing done to that */
    bool unties;
    /* To be run: [stack][adapter], for each stack of routed experts in the order that they were
     * bound. NULL where an adapter leaves one alone, and empty if none has such modules. */
    const adapter_module **stacks;
    size_t stack_count, stack_capacity; /* in items */
} adapter_set;

/* Call it before the checkpoint's weights are opened. The
 * set must not move, and borrows `loras`, whose paths are local. */
void adapter_set_open(adapter_set *self, checkpoint *source, const ingle_lora *loras, size_t count,
                      lora_use use);

/* Whether the model has a module or a tensor, but never runs it. */
typedef bool adapter_idle_fn(const void *context, const char *name);

/* Refuses any tensor that has had no effect, unless it is idle. */
void adapter_set_check_use(const adapter_set *self, adapter_idle_fn *is_idle, const void *context);
void adapter_set_close(adapter_set *self);
