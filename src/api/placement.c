#include "api/placement.h"

#include "api/sizing.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/system.h"
#include "device/guard.h"
#include "program/cost.h"

#include <stdio.h>
#include <string.h>

/* Kept back from a limit on reserved memory, for the tokenizer, requests, later threads' stacks and
 * malloc's arenas: the least, and an eighth of what the weights leave, up to the most. */
enum { LEAST_HEADROOM = 48000000, MOST_HEADROOM = 1000000000 };

static bool has_draft(const placement *self) {
    return self->draft && self->draft->network;
}

static bool is_named(const placement *self) {
    return self->options->device && strcmp(self->options->device, "auto") != 0;
}

static bool open_device(placement *self, const char *name, bool *has_opened, ingle_error *error) {
    const ingle_model_options *options = self->options;
    backend_options settings = {.threads = options->threads,
                                .int8_cache = options->kv_cache_dtype &&
                                              strcmp(options->kv_cache_dtype, "int8") == 0};
    test_scope needed = {0};
    snprintf(self->device_name, sizeof self->device_name, "%s", name);
    scope_add_program(&needed, self->code);
    if (has_draft(self))
        scope_add_program(&needed, &self->draft->network->code);
    return (self->device =
                guard_open(name, is_named(self), &needed, &settings, has_opened, error)) &&
           (!has_draft(self) || (self->draft->device = backend_open(name, &settings, error)));
}

static void close_device(placement *self) {
    backend_close(self->device);
    self->device = NULL;
    if (has_draft(self)) {
        backend_close(self->draft->device);
        self->draft->device = NULL;
    }
}

/* ---- Memory ---------------------------------------------------------------------------------- */

static uint64_t held_bytes(const ingle_model_info *info) {
    return info->weight_bytes - info->mapped_expert_bytes + info->scratch_bytes + info->cache_bytes;
}

static bool check_limits(placement *self, ingle_error *error) {
    backend *device = self->device;
    ingle_model_info *info = self->info;
    backend_needs needs;
    if (!device->type->measure(device, self->code, &self->limits, &needs, error))
        return false;
    info->memory_bytes = device->memory_bytes;
    info->scratch_bytes =
        needs.scratch_bytes + needs.state_bytes * (uint64_t)self->limits.state_slots;
    info->cache_bytes = needs.cache_bytes_per_token * (uint64_t)self->limits.pages *
                        (uint64_t)self->limits.page_size;
    bool shares =
        self->beside && self->beside->device->type == device->type && !device->memory_is_free;
    uint64_t needed = held_bytes(info) + (shares ? held_bytes(self->beside->info) : 0);
    uint64_t allowed = sizing_allowed_bytes(self->options, device->memory_bytes);
    return needed <= allowed ||
           error_set(error, INGLE_ERROR_MEMORY,
                     "this needs %s of memory, but may use %s; choose smaller or quantized "
                     "checkpoints, or lower --context",
                     string_bytes(needed).text, string_bytes(allowed).text);
}

/* By now the files are mapped and the device's threads have their stacks, so those are counted. */
static void heed_reservation_limit(backend *device, uint64_t weight_bytes) {
    if (device->type != &backend_cpu && device->type != &backend_reference)
        return;
    uint64_t bytes = system_reservable_bytes();
    uint64_t headroom = MIN(LEAST_HEADROOM + (bytes - MIN(bytes, weight_bytes)) / 8, MOST_HEADROOM);
    bytes = bytes > headroom ? bytes - headroom : 1; /* 0 would mean that it is not known */
    if (bytes < device->memory_bytes) {
        device->memory_bytes = bytes;
        device->memory_is_free = true;
    }
}

static bool try_sizes(placement *self, ingle_error *error) {
    return self->keeps_limits ? check_limits(self, error)
                              : sizing_choose(self->device, self->code, self->vision,
                                              self->draft ? self->draft : &(draft_model){0},
                                              self->options, self->info, &self->limits, error);
}

/* The system then keeps the busiest experts in whatever memory the cache leaves it. */
static bool map_experts(placement *self, uint64_t bytes, ingle_error *error) {
    self->device->maps_experts = true;
    self->device->advice.cache_share /= 4;
    self->info->weight_bytes -= bytes;
    bool fits = try_sizes(self, error);
    self->info->weight_bytes += bytes;
    self->info->mapped_expert_bytes = bytes;
    return fits || error_prefix(error, "even with the experts left in their files");
}

static bool choose_sizes(placement *self, ingle_error *error) {
    ingle_model_info before = *self->info;
    ingle_error fault = {0};
    if (try_sizes(self, &fault))
        return true;
    uint64_t experts = program_expert_bytes(self->code);
    if (fault.status != INGLE_ERROR_MEMORY || !self->info->memory_bytes || !experts ||
        !self->device->can_map_experts || !self->has_files)
        return error_pass(&fault, error);
    *self->info = before;
    return map_experts(self, experts, error);
}

/* ---- Choosing -------------------------------------------------------------------------------- */

static bool compile(placement *self, ingle_error *error) {
    draft_model *draft = self->draft;
    return self->device->type->compile(self->device, self->code, &self->limits, error) &&
           (!has_draft(self) || draft->device->type->compile(draft->device, &draft->network->code,
                                                             &draft->limits, error));
}

static bool settle(placement *self, ingle_error *error) {
    backend *device = self->device;
    ingle_model_info *info = self->info;
    uint64_t whole_bytes = device->memory_bytes;
    heed_reservation_limit(device, info->weight_bytes);
    info->memory_is_limited = device->memory_bytes < whole_bytes;
    info->memory_is_free = device->memory_is_free;
    if (self->only_sizes && device->memory_is_free) /* the others in a budget will make room */
        device->memory_bytes = MAX(device->memory_bytes, self->options->memory_budget_bytes);
    if (choose_sizes(self, error)) {
        info->total_bytes =
            info->weight_bytes + info->scratch_bytes + info->cache_bytes + info->vision_bytes;
        return self->only_sizes || compile(self, error);
    }
    if (info->memory_is_limited && error && error->status == INGLE_ERROR_MEMORY)
        error_write_prefix(error, "ulimit -v, ulimit -d or strict overcommit leaves too little");
    return false;
}

static void add_note(ingle_model_info *info, const char *reason) {
    buffer note = {0};
    buffer_add_format(&note, "%s%s%s", info->device_note, *info->device_note ? "; and " : "",
                      reason);
    snprintf(info->device_note, sizeof info->device_note, "%s", buffer_string(&note));
    buffer_free(&note);
}

/* Leaves the GPU open only if it can run the model. */
static bool try_gpu(placement *self, gpu_walk *at) {
    ingle_model_info before = *self->info;
    ingle_error fault = {0};
    bool is_open = open_device(self, at->name, &at->may_have_more, &fault);
    if (is_open && settle(self, &fault))
        return true;
    close_device(self);
    *self->info = before;
    if (is_open || fault.status != INGLE_ERROR_NOT_FOUND)
        add_note(self->info, fault.message);
    return false;
}

bool placement_choose(placement *self, ingle_error *error) {
    for (gpu_walk at = {0}; !is_named(self) && gpu_walk_next(&at);)
        if (try_gpu(self, &at))
            return true;
    const char *name = is_named(self) ? self->options->device : backend_cpu.name;
    return open_device(self, name, &(bool){false}, error) && settle(self, error);
}
