/* The ways to spread a model, the fastest first: all of it on GPUs; the experts in main memory,
 * with a cache of them on the GPUs; the first layers on the CPU, with or without that. */
#include "api/spreading.h"

#include "api/sensing.h"
#include "api/sizing.h"
#include "base/buffer.h"
#include "base/memory.h"
#include "program/cost.h"

#include <string.h>

#define ENDLESS_BYTES ((uint64_t)1 << 60)

enum {
    /* While weights wait for room, the KV cache gets one part in so many of the GPUs, or enough for
     * MODEST_TOKENS if that is more. */
    CACHE_PARTS = 6,
    MODEST_TOKENS = 8192,
    AMPLE_TOKENS = 32768,
    SCRATCH_PARTS = 4, /* steps are shortened until they take no more of a GPU */
    ENCODER_PARTS = 3, /* an encoder that takes more runs on the CPU */
    HOST_STEP_TOKENS = 512,
    LEAST_STEP_TOKENS = 128,
    STREAMING_STEP_TOKENS = 4096, /* each step of a prompt fetches every expert once */
    HOST_SEQUENCES = 64,
    USUAL_IMAGE_ROWS = 2048,
};

typedef enum spread_way { ON_GPUS, EXPERTS_ON_HOST, LAYERS_ON_HOST } spread_way;

typedef struct spreader {
    placement *where;
    deal *table;
    seat *host, *last;
    ingle_model_info before;
    backend_advice advice; /* the last GPU's */
    uint64_t gpu_bytes;    /* all their room */
    uint64_t encoder_bytes;
    bool sees_on_gpu;
} spreader;

// NOLINTBEGIN(*-macro-parentheses)
#define EACH_GPU(place, table) \
    for (seat *place = (table)->seats + 1; place < (table)->seats + (table)->count; place++)
// NOLINTEND(*-macro-parentheses)

static const draft_model *draft_of(const placement *where) {
    return where->draft && where->draft->network ? where->draft : NULL;
}

/* Roughly, for one sequence. */
static uint64_t cache_bytes_for(const ingle_model_info *info, int32_t tokens) {
    uint64_t all = (uint64_t)MIN(tokens, info->trained_context);
    uint64_t near = MIN(all, 2 * (uint64_t)info->window_tokens);
    return all * info->cache_bytes_per_token - (all - near) * info->window_bytes_per_token +
           3 * info->state_bytes;
}

bool spread_wants_more(const placement *where, const deal *table, const ingle_model_info *whole) {
    int32_t asked = where->options->max_model_len;
    uint64_t needed = whole->weight_bytes + cache_bytes_for(whole, asked ? asked : AMPLE_TOKENS);
    uint64_t room = 0;
    for (const seat *place = table->seats + 1; place < table->seats + table->count; place++) {
        room += sizing_room(where->options, place->device);
        needed += whole->scratch_bytes;
    }
    return room < needed;
}

/* ---- Room ------------------------------------------------------------------------------------ */

static bool share_memory(const backend *first, const backend *second) {
    return backend_is_host(first->type)
               ? backend_is_host(second->type)
               : first->type == second->type && first->adapter == second->adapter;
}

/* Of the back ends on one GPU, the one that was opened last has found the least. */
static void find_room(spreader *self, seat *place) {
    const draft_model *draft = draft_of(self->where);
    const backend *least = place->device;
    uint64_t sharers = 0;
    EACH_GPU(other, self->table) {
        if (!share_memory(place->device, other->device))
            continue;
        sharers++;
        least = other->device->memory_bytes < least->memory_bytes ? other->device : least;
    }
    if (draft && share_memory(least, draft->device) &&
        draft->device->memory_bytes < least->memory_bytes)
        least = draft->device;
    place->room_bytes = sizing_room(self->where->options, least) / MAX(sharers, 1);
    self->gpu_bytes += place->room_bytes;
    self->before.memory_bytes += least->memory_bytes / MAX(sharers, 1);
}

static void find_rooms(spreader *self) {
    const placement *where = self->where;
    uint64_t budget = where->options->memory_budget_bytes;
    self->before.memory_bytes = 0;
    self->before.memory_is_free = self->last->device->memory_is_free;
    self->before.memory_is_capped = self->last->device->is_capped;
    EACH_GPU(place, self->table) {
        find_room(self, place);
    }
    /* When only sizing, the others in a budget will make room. */
    if (budget &&
        (budget < self->gpu_bytes || (where->only_sizes && self->before.memory_is_free))) {
        double scale = (double)budget / (double)MAX(self->gpu_bytes, 1);
        EACH_GPU(place, self->table) {
            place->room_bytes = (uint64_t)(scale * (double)place->room_bytes);
        }
        self->gpu_bytes = budget;
    }
    if (self->host->device)
        self->host->room_bytes = sizing_room(where->options, self->host->device);
}

/* For the largest image if that costs little, and otherwise for a usual one. */
static void seat_encoder(spreader *self) {
    const senses *half = self->where->senses;
    backend *device = self->last->device;
    self->sees_on_gpu = true;
    if (!half)
        return;
    uint64_t room = self->last->room_bytes, bytes = sensing_bytes(half, device, INT32_MAX);
    if (bytes > room / 8)
        bytes = sensing_bytes(half, device, USUAL_IMAGE_ROWS);
    self->encoder_bytes = bytes + device->instance_bytes;
    self->sees_on_gpu = self->encoder_bytes <= room / ENCODER_PARTS || !self->host->device;
    if (!self->sees_on_gpu)
        self->encoder_bytes = sensing_bytes(half, self->host->device, USUAL_IMAGE_ROWS);
}

static uint64_t host_bytes(const spreader *self) {
    uint64_t bytes = seat_bytes(self->host);
    EACH_GPU(place, self->table) {
        bytes += place->load.host_bytes;
        bytes += place->device->maps_experts ? 0 : place->load.expert_bytes;
    }
    return bytes;
}

/* ---- One try --------------------------------------------------------------------------------- */

/* As if the last GPU had the whole model, and memory without end. */
static bool choose_limits(spreader *self, backend_advice advice, ingle_error *error) {
    placement *where = self->where;
    backend *device = self->last->device;
    *where->info = self->before;
    if (where->keeps_limits)
        return true;
    ingle_model_options options = *where->options;
    options.memory_budget_bytes = 0;
    if (options.kv_cache_bytes)
        options.kv_cache_bytes = MIN(options.kv_cache_bytes, advice.cache_bytes);
    uint64_t memory_bytes = device->memory_bytes;
    device->advice = advice;
    device->memory_bytes = ENDLESS_BYTES;
    bool ok = sizing_choose(device, where->code, where->senses,
                            where->draft ? where->draft : &(draft_model){0}, &options, where->info,
                            &where->limits, error);
    device->memory_bytes = memory_bytes;
    where->info->memory_bytes = self->before.memory_bytes;
    return ok;
}

static uint64_t draft_bytes(const draft_model *draft) {
    return !draft ? 0
                  : draft->network->info.weight_bytes + draft->needs.scratch_bytes +
                        draft->needs.state_bytes * (uint64_t)draft->limits.state_slots +
                        deal_page_bytes(&draft->needs, &draft->limits);
}

static bool refuse_gpu(const spreader *self, ingle_error *error) {
    const seat *last = self->last;
    const seat_load *load = &last->load;
    const backend *device = last->device;
    if (seat_bytes(last) <= last->room_bytes)
        return error_set(
            error, INGLE_ERROR_MEMORY,
            "the model needs more than %s of memory, but may use %s of the devices "
            "that were named; choose a smaller or quantized model, or try --quantize 4",
            string_bytes(self->where->info->weight_bytes).text, string_bytes(self->gpu_bytes).text);
    return error_set(
        error, INGLE_ERROR_MEMORY,
        "the model needs %s of %s for even its last layer (%s of weights, %s of scratch space and "
        "%s of cache), but may use %s%s, or use --device cpu",
        string_bytes(seat_bytes(last)).text, device->description,
        string_bytes(load->weight_bytes + load->expert_cache_bytes + last->guest_bytes).text,
        string_bytes(load->scratch_bytes).text, string_bytes(load->cache_bytes).text,
        string_bytes(last->room_bytes).text,
        device->is_capped ? ", which is what its driver leaves of --gpu-memory; raise that"
                          : "; stop other programs on it");
}

static bool check_host(const spreader *self, ingle_error *error) {
    const placement *beside = self->where->beside;
    uint64_t own = host_bytes(self), on_gpus = 0, needed = own;
    EACH_GPU(place, self->table) {
        on_gpus += seat_bytes(place);
        needed += place->device->is_unified ? seat_bytes(place) : 0;
    }
    needed += beside ? beside->info->host_bytes : 0;
    return !self->host->device || needed <= self->host->room_bytes ||
           error_set(error, INGLE_ERROR_MEMORY,
                     "the model needs %s of main memory%s, with %s on %s, but may use %s of this "
                     "machine's %s; choose a smaller or quantized model, or try --quantize 4",
                     string_bytes(needed).text,
                     self->host->device->maps_experts ? " even with the experts left in their files"
                                                      : "",
                     string_bytes(on_gpus).text, self->last->device->description,
                     string_bytes(self->host->room_bytes).text,
                     string_bytes(self->host->device->memory_bytes).text);
}

static bool try_deal(spreader *self, spread_way way, ingle_error *error) {
    self->table->limits = self->where->limits;
    self->host->guest_bytes = self->sees_on_gpu ? 0 : self->encoder_bytes;
    self->last->guest_bytes =
        draft_bytes(draft_of(self->where)) + (self->sees_on_gpu ? self->encoder_bytes : 0);
    /* Looking tokens up costs the CPU nothing. */
    deal *table = self->table;
    int32_t on_host = way != ON_GPUS && !table->kept_pieces
                          ? INT32_MAX
                          : self->host->device && !self->where->code->ops->layer;
    while (deal_layers(table, on_host, error)) {
        if (check_host(self, error))
            return true;
        if (!table->kept_pieces || table->kept_pieces + 1 == table->pieces)
            return false;
        table->kept_pieces++;
    }
    return error->status == INGLE_ERROR_MEMORY && refuse_gpu(self, error);
}

/* ---- One way --------------------------------------------------------------------------------- */

/* Returns false, and changes nothing, if no device would do anything differently. */
static bool map_experts(const spreader *self, bool maps) {
    bool any = false;
    for (seat *place = self->host; place <= self->last; place++) {
        backend *device = place->device;
        bool can = device && device->can_map_experts && self->where->has_files &&
                   (place == self->host || device->offloads_experts);
        if (device)
            any |= device->maps_experts = maps && can;
    }
    return any;
}

static uint64_t step_bytes(const ingle_model_info *info) {
    return info->scratch_bytes - info->state_bytes * (uint64_t)info->sequences;
}

/* Scratch space includes what all the weights gain by repacking, which no shorter step saves. */
static bool choose_step(spreader *self, spread_way way, backend_advice *advice,
                        ingle_error *error) {
    *advice = self->advice;
    advice->cache_bytes = ENDLESS_BYTES;
    if (way != ON_GPUS || self->table->count == 2) {
        advice->tokens =
            way == EXPERTS_ON_HOST ? STREAMING_STEP_TOKENS : MIN(advice->tokens, HOST_STEP_TOKENS);
        advice->sequences = MIN(advice->sequences, HOST_SEQUENCES);
    }
    backend_advice shortest = *advice;
    shortest.tokens = LEAST_STEP_TOKENS;
    if (!choose_limits(self, shortest, error))
        return false;
    uint64_t most = step_bytes(self->where->info) + self->last->room_bytes / SCRATCH_PARTS;
    for (;; advice->tokens /= 2) {
        if (!choose_limits(self, *advice, error))
            return false;
        if (step_bytes(self->where->info) <= most || advice->tokens <= LEAST_STEP_TOKENS)
            return true;
    }
}

static uint64_t first_cache_bytes(const spreader *self, spread_way way) {
    const ingle_model_options *options = self->where->options;
    const ingle_model_info *info = self->where->info;
    if (options->kv_cache_bytes)
        return options->kv_cache_bytes;
    uint64_t spare = self->gpu_bytes - MIN(self->gpu_bytes, info->weight_bytes);
    double share = options->memory_budget_bytes ? 0.25 : self->advice.cache_share;
    int32_t tokens = options->max_model_len ? options->max_model_len : MODEST_TOKENS;
    return MAX(way == ON_GPUS ? (uint64_t)(share * (double)spare) : self->gpu_bytes / CACHE_PARTS,
               cache_bytes_for(info, tokens) + 1);
}

/* Shrinks the KV cache until all fits, or it has become too small. */
static bool try_way(spreader *self, spread_way way, ingle_error *error) {
    const ingle_model_options *options = self->where->options;
    const ingle_model_info *info = self->where->info;
    backend_advice advice;
    if (!choose_step(self, way, &advice, error))
        return false;
    bool has_choice = self->host->device && !options->kv_cache_bytes;
    bool has_fallback = way == ON_GPUS || self->table->kept_pieces;
    int32_t least = has_fallback && has_choice ? MIN(SPREAD_LEAST_CONTEXT, info->context) : 0;
    uint64_t earlier = UINT64_MAX;
    advice.cache_bytes = first_cache_bytes(self, way);
    for (ingle_error fault = {0};; advice.cache_bytes = MAX(earlier / 8 * 7, 1)) {
        if (!choose_limits(self, advice, &fault))
            return earlier == UINT64_MAX && error_pass(&fault, error);
        if (earlier != UINT64_MAX && (info->context < least || info->cache_bytes >= earlier))
            return false;
        if (try_deal(self, way, error))
            return true;
        if (error->status != INGLE_ERROR_MEMORY)
            return false;
        earlier = info->cache_bytes;
    }
}

static bool try_unmapped(spreader *self, spread_way way, ingle_error *error) {
    EACH_GPU(place, self->table) {
        place->device->offloads_experts =
            way == EXPERTS_ON_HOST && !(self->table->kept_pieces && place == self->last);
    }
    map_experts(self, false);
    return try_way(self, way, error);
}

static bool try_with_host(spreader *self, spread_way way, ingle_error *error) {
    return try_unmapped(self, way, error) ||
           (error->status == INGLE_ERROR_MEMORY && program_expert_bytes(self->where->code) &&
            map_experts(self, true) && try_way(self, way, error));
}

static bool can_offload(const spreader *self) {
    bool can = program_expert_bytes(self->where->code) > 0;
    EACH_GPU(place, self->table) {
        can &= place->device->can_offload_experts && !place->device->is_unified;
    }
    return can;
}

static bool try_ways(spreader *self, ingle_error *error) {
    if (self->table->kept_pieces)
        return try_unmapped(self, EXPERTS_ON_HOST, error);
    bool may_fit = self->before.weight_bytes < self->gpu_bytes;
    if (may_fit || !self->host->device) {
        if (try_unmapped(self, ON_GPUS, error))
            return true;
        if (error->status != INGLE_ERROR_MEMORY || !self->host->device)
            return false;
    }
    return (can_offload(self) && try_with_host(self, EXPERTS_ON_HOST, error)) ||
           try_with_host(self, LAYERS_ON_HOST, error);
}

/* ---- The result ------------------------------------------------------------------------------ */

/* Experts take a little more room once they are repacked. A second model may follow one whose
 * limits are kept. */
static void grow_expert_cache(const spreader *self, seat *place) {
    seat_load *load = &place->load;
    if (!place->device->offloads_experts || !load->expert_bytes)
        return;
    uint64_t spare = (place->room_bytes - seat_bytes(place)) / (self->where->keeps_limits ? 2 : 1);
    load->expert_cache_bytes += MIN(spare, load->expert_bytes + load->expert_bytes / 4);
    place->device->expert_cache_bytes = load->expert_cache_bytes;
}

static void sum_up(const spreader *self) {
    ingle_model_info *info = self->where->info;
    const draft_model *draft = draft_of(self->where);
    info->cache_bytes = draft ? deal_page_bytes(&draft->needs, &draft->limits) : 0;
    info->scratch_bytes =
        draft ? draft_bytes(draft) - draft->network->info.weight_bytes - info->cache_bytes : 0;
    info->vision_bytes = self->encoder_bytes;
    int32_t seated = 0;
    bool uses_host = self->host->end > 0;
    for (seat *place = self->host; place <= self->last; place++) {
        if (place->first == place->end)
            continue;
        grow_expert_cache(self, place);
        seated++;
        uses_host |= place->load.expert_bytes > 0;
        info->scratch_bytes += place->load.scratch_bytes + place->load.host_bytes;
        info->cache_bytes += place->load.cache_bytes;
        info->expert_cache_bytes += place->load.expert_cache_bytes;
        info->mapped_expert_bytes += place->device->maps_experts ? place->load.expert_bytes : 0;
    }
    info->is_split = seated > 1 || uses_host;
    uint64_t on_gpus = 0;
    EACH_GPU(place, self->table) {
        on_gpus += seat_bytes(place);
    }
    info->host_bytes = uses_host ? host_bytes(self) + info->mapped_expert_bytes : 0;
    info->total_bytes = on_gpus + info->host_bytes;
    deal_describe(self->table, info->placement, sizeof info->placement);
}

bool spread_model(placement *where, deal *table, bool *sees_on_gpu, ingle_error *error) {
    seat *last = &table->seats[table->count - 1];
    spreader self = {where, table, table->seats, last, *where->info, last->device->advice};
    ingle_error fault = {0};
    find_rooms(&self);
    seat_encoder(&self);
    *sees_on_gpu = self.sees_on_gpu;
    if (!deal_cut(table, error))
        return false;
    if (!try_ways(&self, &fault)) {
        where->info->context = 0;
        return error_pass(&fault, error);
    }
    sum_up(&self);
    return true;
}
