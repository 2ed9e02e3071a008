#include "api/dealing.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "program/cost.h"
#include "program/slice.h"

#include <stdio.h>

bool deal_cut(deal *self, ingle_error *error) {
    const program *code = self->code;
    free(self->cuts);
    if (!(self->cuts = mem_array(code->op_count + 1, sizeof *self->cuts)))
        return error_memory(error);
    self->pieces = 1;
    int32_t layer = code->ops[0].layer;
    for (size_t i = 1; i < program_part_end(code, PART_MODEL); i++)
        if (code->ops[i].layer > layer) {
            layer = code->ops[i].layer;
            self->cuts[self->pieces++] = i;
        }
    self->cuts[self->pieces] = code->op_count;
    return true;
}

/* ---- Weighing -------------------------------------------------------------------------------- */

static uint64_t lora_bytes(const op_lora *lora) {
    uint64_t floats = 0;
    for (int32_t adapter = 0; adapter < lora->adapter_count; adapter++)
        for (int32_t i = 0; i < lora->piece_count; i++) {
            lora_piece piece = lora->pieces[i];
            const lora_term *term = lora_term_of(lora, adapter, i);
            floats += (uint64_t)term->rank * (uint64_t)(piece.inputs + piece.outputs) +
                      (uint64_t)piece.outputs * (!!term->gain + !!term->bias);
        }
    return floats * sizeof(float);
}

/* A table, a head or a draft head's matrix may serve twice. It is held once if it is alone in
 * its ops. */
static bool is_named_earlier(const op *first, const op *source, const weight *matrix) {
    for (const op *other = first; other < source; other++)
        if ((other->kind == OP_EMBED && other->embed.table == matrix) ||
            (other->kind == OP_MATMUL && other->matmul.part_count == 1 &&
             other->matmul.parts[0].matrix == matrix))
            return true;
    return false;
}

static uint64_t op_bytes(const op *first, const op *source) {
    if (source->kind == OP_LORA)
        return lora_bytes(&source->lora);
    if (source->kind == OP_EMBED && source->embed.stays_mapped)
        return 0;
    const weight *matrices[MATMUL_MAX_PARTS];
    int32_t count = op_weights(source, matrices);
    if (count == 1 && (!source->layer || source->part != PART_MODEL) &&
        is_named_earlier(first, source, matrices[0]))
        return 0;
    uint64_t bytes = source->kind == OP_EXPERTS ? lora_bytes(&source->experts.adapters) *
                                                      (uint64_t)source->experts.router.count
                                                : 0;
    for (int32_t i = 0; i < count; i++)
        bytes += weight_bytes(matrices[i]);
    return bytes;
}

static uint64_t pieces_bytes(const deal *self, int32_t first, int32_t end) {
    const op *ops = self->code->ops;
    uint64_t bytes = 0;
    for (size_t i = self->cuts[first]; i < self->cuts[end]; i++)
        bytes += op_bytes(ops + self->cuts[first], ops + i);
    return bytes;
}

uint64_t deal_page_bytes(const backend_needs *needs, const step_limits *limits) {
    return backend_transfer_bytes(needs, limits, POOL_PAGES) * (uint64_t)limits->pages +
           backend_transfer_bytes(needs, limits, POOL_SWA_PAGES) * (uint64_t)limits->swa_pages;
}

static bool measure(const deal *self, seat *place, const program *slice, ingle_error *error) {
    backend *device = place->device;
    step_limits limits = program_limits(slice, self->limits);
    backend_needs needs;
    if (!device->type->measure(device, slice, &limits, &needs, error))
        return false;
    bool sheds = device->offloads_experts || device->maps_experts;
    uint64_t experts = sheds ? program_expert_bytes(slice) : 0;
    int32_t running = MIN(limits.sequences, limits.state_slots);
    place->load = (seat_load){
        .weight_bytes = pieces_bytes(self, place->first, place->end) - experts,
        .scratch_bytes = needs.scratch_bytes + needs.state_bytes * (uint64_t)running,
        .cache_bytes = deal_page_bytes(&needs, &limits) +
                       needs.state_bytes * (uint64_t)(limits.state_slots - running),
        .expert_bytes = experts,
        .expert_cache_bytes = device->offloads_experts ? needs.least_expert_cache_bytes : 0,
        .host_bytes = needs.host_bytes,
        .passes_ceiling =
            (needs.most_tokens && limits.pages > needs.most_tokens / limits.page_size) ||
            (needs.most_slots && limits.state_slots > needs.most_slots)};
    return true;
}

/* Gives a seat the pieces from `first` to its end. */
static bool give(const deal *self, seat *place, int32_t first, ingle_error *error) {
    place->first = first;
    place->load = (seat_load){0};
    if (first == place->end)
        return true;
    program slice;
    bool ok = program_slice(self->code, self->cuts[first], self->cuts[place->end], &slice, error) &&
              measure(self, place, &slice, error);
    program_free(&slice);
    return ok;
}

/* ---- Dealing --------------------------------------------------------------------------------- */

static bool fits(const seat *place) {
    return seat_bytes(place) <= place->room_bytes && !place->load.passes_ceiling;
}

/* As many pieces before its end as fit, back to `least` at most. */
static bool fill(const deal *self, seat *place, int32_t least, ingle_error *error) {
    int32_t most = place->end;
    for (int32_t first = least; least < most; first = (least + most) / 2) {
        if (!give(self, place, first, error))
            return false;
        if (fits(place))
            most = first;
        else
            least = first + 1;
    }
    return place->first == most || give(self, place, most, error);
}

/* Where a seat begins if it and those before it share what is left in proportion to their room. */
static int32_t fair_start(const deal *self, const seat *place) {
    double rooms = 0, own = 0;
    for (const seat *other = self->seats + 1; other <= place; other++)
        rooms += own = (double)(other->room_bytes - MIN(other->room_bytes, other->guest_bytes));
    double before = (double)pieces_bytes(self, 0, place->end) * (1 - own / MAX(rooms, 1));
    int32_t first = 0;
    for (; first + 1 < place->end; first++) {
        double piece = (double)pieces_bytes(self, first, first + 1);
        if (before <= piece / 2)
            break;
        before -= piece;
    }
    return first;
}

static bool keep_pieces(const deal *self, seat *last, ingle_error *error) {
    uint64_t both = last[-1].room_bytes + last->room_bytes;
    last->end = self->pieces;
    if (!give(self, last, last->end - self->kept_pieces, error))
        return false;
    last->room_bytes = MIN(seat_bytes(last), both);
    last[-1].room_bytes = both - last->room_bytes;
    return fits(last) || error_memory(error);
}

static bool deal_once(deal *self, bool is_fair, ingle_error *error) {
    seat *place = self->seats + self->count - 1;
    if (self->kept_pieces && !keep_pieces(self, place--, error))
        return false;
    int32_t end = self->pieces - self->kept_pieces;
    for (; place > self->seats; place--) {
        place->first = place->end = end;
        place->load = (seat_load){0};
        if (!fill(self, place, is_fair ? fair_start(self, place) : 0, error))
            return false;
        if (place->first == self->pieces)
            return give(self, place, end - 1, error) && error_memory(error);
        end = place->first;
    }
    self->seats[0].end = end;
    return true;
}

bool deal_layers(deal *self, int32_t most_on_host, ingle_error *error) {
    seat *host = self->seats;
    return deal_once(self, true, error) &&
           (!host->end || self->count == 2 || deal_once(self, false, error)) &&
           (host->end <= most_on_host || error_memory(error)) && give(self, host, 0, error);
}

/* ---- Describing ------------------------------------------------------------------------------ */

static void describe_seat(const deal *self, const seat *place, buffer *text) {
    const op *ops = self->code->ops;
    const backend *device = place->device;
    int32_t first = MAX(ops[self->cuts[place->first]].layer, 1);
    int32_t last = ops[self->cuts[place->end - 1]].layer;
    if (last < first)
        buffer_add_string(text, "the embedding");
    else if (last == first)
        buffer_add_format(text, "layer %d", first);
    else
        buffer_add_format(text, "layers %d-%d", first, last);
    buffer_add_format(text, " on %s%s, in %s", backend_is_host(device->type) ? "" : place->name,
                      device->description +
                          (backend_is_host(device->type) ? 0 : strcspn(device->description, " ")),
                      string_bytes(seat_bytes(place)).text);
    if (place->load.expert_cache_bytes)
        buffer_add_format(text, ", of which %s caches experts",
                          string_bytes(place->load.expert_cache_bytes).text);
}

void deal_describe(const deal *self, char *text, size_t size) {
    buffer line = {0};
    uint64_t experts[2] = {0};
    for (const seat *place = self->seats; place < self->seats + self->count; place++) {
        if (place->first == place->end)
            continue;
        buffer_add_string(&line, line.size ? "; " : "");
        describe_seat(self, place, &line);
        experts[place->device->maps_experts] += place->load.expert_bytes;
    }
    for (int is_mapped = 0; is_mapped < 2; is_mapped++)
        if (experts[is_mapped])
            buffer_add_format(&line, "; %s of experts in %s", string_bytes(experts[is_mapped]).text,
                              is_mapped ? "their files" : "main memory");
    snprintf(text, size, "%s", buffer_string(&line));
    buffer_free(&line);
}
