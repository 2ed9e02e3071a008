#include "api/placement.h"

#include "api/sizing.h"
#include "api/spreading.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "base/ranges.h"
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

static backend_options settings_of(const placement *self) {
    const ingle_model_options *options = self->options;
    return (backend_options){.threads = options->threads,
                             .int8_cache = options->kv_cache_dtype &&
                                           strcmp(options->kv_cache_dtype, "int8") == 0,
                             .memory_cap = options->gpu_memory_bytes};
}

/* By now the files are mapped and the device's threads have their stacks, so those are counted. */
static bool heed_reservation_limit(backend *device, uint64_t weight_bytes) {
    if (!backend_is_host(device->type))
        return false;
    uint64_t bytes = system_reservable_bytes();
    uint64_t headroom = MIN(LEAST_HEADROOM + (bytes - MIN(bytes, weight_bytes)) / 8, MOST_HEADROOM);
    bytes = bytes > headroom ? bytes - headroom : 1; /* 0 would mean that it is not known */
    if (bytes >= device->memory_bytes)
        return false;
    device->memory_bytes = bytes;
    return device->memory_is_free = true;
}

static backend *open_tested(const placement *self, const char *name, bool *has_opened,
                            ingle_error *error) {
    backend_options settings = settings_of(self);
    test_scope needed = {0};
    scope_add_program(&needed, self->code);
    if (has_draft(self))
        scope_add_program(&needed, &self->draft->network->code);
    return guard_open(name, is_named(self), &needed, &settings, has_opened, error);
}

static bool open_draft(placement *self, const char *name, ingle_error *error) {
    if (!has_draft(self))
        return true;
    backend_options settings = settings_of(self);
    backend_close(self->draft->device);
    return (self->draft->device = backend_open(name, &settings, error)) != NULL;
}

static bool open_device(placement *self, const char *name, bool *has_opened, ingle_error *error) {
    snprintf(self->device_name, sizeof self->device_name, "%s", name);
    return (self->device = open_tested(self, name, has_opened, error)) &&
           open_draft(self, name, error);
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
    uint64_t allowed = device->is_capped
                           ? sizing_room(self->options, device)
                           : sizing_allowed_bytes(self->options, device->memory_bytes);
    return needed <= allowed ||
           error_set(error, INGLE_ERROR_MEMORY,
                     "this needs %s of memory, but may use %s; choose smaller or quantized "
                     "checkpoints, or lower --context",
                     string_bytes(needed).text, string_bytes(allowed).text);
}

static bool try_sizes(placement *self, ingle_error *error) {
    return self->keeps_limits ? check_limits(self, error)
                              : sizing_choose(self->device, self->code, self->senses,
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

static bool is_cramped(const placement *self) {
    return !self->keeps_limits && !self->options->max_model_len && !self->options->kv_cache_bytes &&
           self->info->context < MIN(self->info->trained_context, SPREAD_LEAST_CONTEXT);
}

/* `info` is the model's, before any sizing. */
static bool fits_when_lighter(const placement *self, ingle_model_info info) {
    placement lighter = *self;
    lighter.info = &info;
    info.weight_bytes -= self->optional_bytes;
    return self->optional_bytes && try_sizes(&lighter, &(ingle_error){0}) && !is_cramped(&lighter);
}

static bool choose_sizes(placement *self, ingle_error *error) {
    ingle_model_info before = *self->info;
    ingle_error fault = {0};
    bool fits = try_sizes(self, &fault);
    self->is_overweight = (!fits || is_cramped(self)) && fits_when_lighter(self, before);
    if (self->is_overweight)
        return error_set(error, INGLE_ERROR_MEMORY, "too little memory would be left on %s",
                         self->device->description);
    if (fits)
        return true;
    uint64_t experts = program_expert_bytes(self->code);
    if (fault.status != INGLE_ERROR_MEMORY || !self->info->memory_bytes || !experts ||
        !backend_is_host(self->device->type) || !self->device->can_map_experts || !self->has_files)
        return error_pass(&fault, error);
    *self->info = before;
    return map_experts(self, experts, error);
}

/* ---- One device ------------------------------------------------------------------------------ */

/* A back end cannot be measured once it has been compiled. */
static bool compile(placement *self, ingle_error *error) {
    draft_model *draft = self->draft;
    backend *device = self->device;
    return device->type->measure(device, self->code, &self->limits, &self->needs, error) &&
           device->type->compile(device, self->code, &self->limits, error) &&
           (!has_draft(self) || draft->device->type->compile(draft->device, &draft->network->code,
                                                             &draft->limits, error));
}

static bool size_whole(placement *self, ingle_error *error) {
    backend *device = self->device;
    ingle_model_info *info = self->info;
    info->memory_is_limited = heed_reservation_limit(device, info->weight_bytes);
    info->memory_is_free = device->memory_is_free;
    info->memory_is_capped = device->is_capped;
    uint64_t guests = (uint64_t)(has_draft(self) + (self->senses != NULL)) * device->instance_bytes;
    if (device->is_capped)
        device->memory_bytes -= MIN(guests, device->memory_bytes - 1);
    if (self->only_sizes && device->memory_is_free) /* the others in a budget will make room */
        device->memory_bytes = MAX(device->memory_bytes, self->options->memory_budget_bytes);
    if (choose_sizes(self, error)) {
        info->total_bytes =
            info->weight_bytes + info->scratch_bytes + info->cache_bytes + info->vision_bytes;
        snprintf(info->placement, sizeof info->placement, "all on %s%s", device->description,
                 device->maps_experts ? ", with the experts in their files" : "");
        return true;
    }
    if (info->memory_is_limited && error && error->status == INGLE_ERROR_MEMORY)
        error_write_prefix(error, "ulimit -v, ulimit -d or strict overcommit leaves too little");
    return false;
}

static bool take_whole(placement *self, ingle_error *error) {
    const ingle_model_info *info = self->info;
    return self->only_sizes ||
           (backend_hold(self->device, info->total_bytes - info->vision_bytes, error) &&
            compile(self, error));
}

/* ---- Several --------------------------------------------------------------------------------- */

static bool open_seat(const placement *self, seat *place, const char *name, ingle_error *error) {
    snprintf(place->name, sizeof place->name, "%s", name);
    if (!(place->device = open_tested(self, name, &(bool){false}, error)))
        return false;
    heed_reservation_limit(place->device, self->info->weight_bytes);
    return true;
}

/* Only cards with memory of their own add any. */
static void open_further_cards(const placement *self, deal *table, const ingle_model_info *whole) {
    const backend *first = table->seats[1].device;
    for (int32_t adapter = first->adapter + 1;
         first->type->has_adapters && !first->is_unified && adapter < SPLIT_MAX_DEVICES - 1 &&
         spread_wants_more(self, table, whole);
         adapter++) {
        char name[32];
        seat *place = &table->seats[table->count];
        ingle_error fault = {0};
        snprintf(name, sizeof name, "%s:%d", first->type->name, adapter);
        if (open_seat(self, place, name, &fault) && !place->device->is_unified &&
            place->device->memory_is_free) {
            table->count++;
            continue;
        }
        backend_close(place->device);
        place->device = NULL;
        if (fault.status == INGLE_ERROR_NOT_FOUND)
            break;
    }
}

/* The last has the head and any guests. Cards that are about alike keep their order. */
static void put_roomiest_last(deal *table) {
    seat *last = &table->seats[table->count - 1];
    for (seat *place = table->seats + 1; place < last; place++)
        if (place->device->memory_bytes / 4 * 3 > last->device->memory_bytes) {
            seat other = *place;
            *place = *last;
            *last = other;
        }
}

/* Makes one back end of the devices that have got layers. */
static bool take_spread(placement *self, deal *table, ingle_error *error) {
    split_share shares[SPLIT_MAX_DEVICES];
    int32_t count = 0;
    bool ok = true;
    for (seat *place = table->seats; place < table->seats + table->count; place++) {
        if (place->first == place->end)
            continue;
        bool has_encoder =
            place == &table->seats[table->count - 1] && strcmp(place->name, self->device_name) == 0;
        uint64_t bytes = seat_bytes(place) - (has_encoder ? self->info->vision_bytes : 0);
        ok = ok && (self->only_sizes || backend_hold(place->device, bytes, error));
        shares[count++] = (split_share){place->device, table->cuts[place->first]};
        place->device = NULL;
    }
    self->device = count == 1 ? shares->device : split_open(shares, count, error);
    return ok && self->device;
}

/* A second back end on the last card takes the last layers, experts and all. */
static bool keep_experts(placement *self, deal *table, bool *sees_on_gpu) {
    seat *twin = &table->seats[table->count++];
    *twin = twin[-1];
    twin[-1].guest_bytes = 0;
    table->kept_pieces = 1;
    if ((twin->device = open_tested(self, twin->name, &(bool){false}, &(ingle_error){0})) &&
        spread_model(self, table, sees_on_gpu, &(ingle_error){0}))
        return true;
    backend_close(twin->device);
    twin->device = NULL;
    table->count--;
    table->kept_pieces = 0;
    return false;
}

/* Experts stay in their files only if the card and main memory together cannot hold them. */
static bool choose_spread(placement *self, deal *table, bool *sees_on_gpu, ingle_error *error) {
    const seat *last = &table->seats[table->count - 1];
    const ingle_model_info before = *self->info;
    if (!spread_model(self, table, sees_on_gpu, error))
        return false;
    if (!last->device->offloads_experts || !last->device->maps_experts ||
        table->count == SPLIT_MAX_DEVICES ||
        self->info->host_bytes > table->seats->room_bytes + last->load.expert_cache_bytes)
        return true;
    *self->info = before;
    if (keep_experts(self, table, sees_on_gpu))
        return true;
    *self->info = before;
    return spread_model(self, table, sees_on_gpu, error);
}

static bool spread(placement *self, deal *table, ingle_error *error) {
    put_roomiest_last(table);
    const seat *last = &table->seats[table->count - 1];
    bool sees_on_gpu;
    if (!open_draft(self, last->name, error) || !choose_spread(self, table, &sees_on_gpu, error))
        return false;
    memcpy(self->device_name, (sees_on_gpu ? last : table->seats)->name, sizeof self->device_name);
    return take_spread(self, table, error);
}

static void clear_table(deal *table) {
    for (seat *place = table->seats; place < table->seats + SPLIT_MAX_DEVICES; place++)
        backend_close(place->device);
    free(table->cuts);
}

/* Beside a GPU, a CPU that is named takes only what is left over. */
static bool open_list(placement *self, deal *table, ingle_error *error) {
    char name[sizeof table->seats->name];
    bool has_gpu = false;
    for (const char *list = self->options->device; split_next_name(&list, name, sizeof name);)
        has_gpu |= !backend_is_host(backend_find(name, NULL));
    for (const char *list = self->options->device; split_next_name(&list, name, sizeof name);) {
        bool is_host = has_gpu && backend_is_host(backend_find(name, NULL));
        if (!open_seat(self, &table->seats[is_host ? 0 : table->count++], name, error))
            return false;
    }
    return !has_gpu || table->seats->device ||
           open_seat(self, table->seats, backend_cpu.name, error);
}

static bool place_on_list(placement *self, ingle_error *error) {
    deal table = {self->code, .count = 1};
    bool ok = backend_check_name(self->options->device, error) && open_list(self, &table, error) &&
              spread(self, &table, error);
    clear_table(&table);
    return ok && (self->only_sizes || compile(self, error));
}

/* Takes the open GPU over. `whole` is what sizing for it alone has left. */
static bool spread_from(placement *self, const ingle_model_info *whole, ingle_error *error) {
    deal table = {self->code, .seats[1].device = self->device, .count = 2};
    memcpy(table.seats[1].name, self->device_name, sizeof self->device_name);
    self->device = NULL;
    if (!is_named(self))
        open_further_cards(self, &table, whole);
    bool ok = open_seat(self, table.seats, backend_cpu.name, error) && spread(self, &table, error);
    clear_table(&table);
    return ok;
}

/* ---- Choosing -------------------------------------------------------------------------------- */

/* An encoder has to fit beside its model, and a browser has too little memory to hold a part.
 * Where a GPU's memory is the host's, a split adds none, unless the GPU is capped. */
static bool may_split(const placement *self) {
    return !RANGES_ARE_COPIED && !self->stays_whole && !backend_is_host(self->device->type) &&
           !(self->keeps_limits && self->code->ops->kind == OP_INPUT) &&
           (!self->device->is_unified || self->device->is_capped);
}

static bool settle(placement *self, ingle_error *error) {
    backend opened = *self->device;
    ingle_model_info before = *self->info;
    ingle_error fault = {0};
    bool fits = size_whole(self, &fault);
    bool is_short =
        fits ? is_cramped(self) : fault.status == INGLE_ERROR_MEMORY && self->info->memory_bytes;
    if (!is_short || !may_split(self) || self->is_overweight)
        return fits ? take_whole(self, error) : error_pass(&fault, error);
    ingle_model_info whole = *self->info;
    char name[sizeof self->device_name];
    memcpy(name, self->device_name, sizeof name);
    *self->info = before;
    *self->device = opened;
    if (spread_from(self, &whole, &fault))
        return self->only_sizes || compile(self, error);
    if (!fits)
        return error_pass(&fault, error);
    close_device(self);
    *self->info = before;
    return open_device(self, name, &(bool){false}, error) && size_whole(self, error) &&
           take_whole(self, error);
}

static void add_note(ingle_model_info *info, const char *reason) {
    buffer note = {0};
    buffer_add_format(&note, "%s%s%s", info->device_note, *info->device_note ? "; and " : "",
                      reason);
    snprintf(info->device_note, sizeof info->device_note, "%s", buffer_string(&note));
    buffer_free(&note);
}

/* Leaves the GPU open only if it can run the model. */
static bool try_gpu(placement *self, gpu_walk *at, ingle_error *error) {
    ingle_model_info before = *self->info;
    ingle_error fault = {0};
    bool is_open = open_device(self, at->name, &at->may_have_more, &fault);
    if (is_open && settle(self, &fault))
        return true;
    close_device(self);
    *self->info = before;
    if (self->is_overweight)
        return error_pass(&fault, error);
    if (is_open || fault.status != INGLE_ERROR_NOT_FOUND)
        add_note(self->info, fault.message);
    return false;
}

bool placement_choose(placement *self, ingle_error *error) {
    if (is_named(self) && strchr(self->options->device, ',') && !self->stays_whole)
        return place_on_list(self, error);
    for (gpu_walk at = {0}; !is_named(self) && gpu_walk_next(&at);)
        if (try_gpu(self, &at, error) || self->is_overweight)
            return !self->is_overweight;
    const char *list = is_named(self) ? self->options->device : backend_cpu.name;
    char name[sizeof self->device_name];
    split_next_name(&list, name, sizeof name);
    if (open_device(self, name, &(bool){false}, error) && settle(self, error))
        return true;
    if (error && error->status == INGLE_ERROR_MEMORY && *self->info->device_note)
        error_write_prefix(error, "with a GPU, %s. On the CPU alone", self->info->device_note);
    return false;
}
