/* `submit` takes a step through every device but the last, and only starts it on that one. If the
 * last can work meanwhile, the next step goes through the others while it does. Those
 * others share a long step in waves. */
#include "backend/split.h"

#include "backend/waves.h"
#include "base/buffer.h"
#include "base/hash.h"
#include "base/memory.h"
#include "program/slice.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct split_stage {
    backend *device;
    size_t first_op, end_op;
    program slice;
    step_limits limits;
    backend_needs needs;
    double *op_seconds; /* [the slice's op] */
    step batch;         /* the engine's, with the ports; or a wave of it, for which: */
    step_sequence *sequences;
    int32_t *saves;
    step_port *ports;
} split_stage;

typedef struct split {
    backend base;
    backend_type type; /* has `sample` and `transfer` only if the devices do */
    split_stage stages[SPLIT_MAX_DEVICES];
    int32_t count;
    const program *code;
    arena memory;
    step_port *ports; /* those between the devices, and then a step's own */
    int32_t *port_widths;
    size_t port_count;
    bool has_waves;
    int32_t *tokens;  /* of a step, none of them pending */
    int32_t *drawn;   /* by the outputs of the last step that has ended */
    step *running[2]; /* on the last device, the earlier first; or NULL */
    ingle_error failure;
} split;

// NOLINTBEGIN(*-macro-parentheses)
#define EACH_STAGE(stage, self) \
    for (split_stage *stage = (self)->stages; stage < (self)->stages + (self)->count; stage++)
// NOLINTEND(*-macro-parentheses)

static split_stage *last_stage(split *self) {
    return &self->stages[self->count - 1];
}

static void split_close(backend *base) {
    split *self = (split *)base;
    EACH_STAGE(stage, self) {
        backend_close(stage->device);
        program_free(&stage->slice);
    }
    arena_free(&self->memory);
    free(self);
}

/* ---- Compiling ------------------------------------------------------------------------------- */

static void add_needs(backend_needs *sum, const backend_needs *part) {
    sum->scratch_bytes += part->scratch_bytes;
    sum->cache_bytes_per_token += part->cache_bytes_per_token;
    sum->swa_bytes_per_token += part->swa_bytes_per_token;
    sum->state_bytes += part->state_bytes;
    sum->host_bytes += part->host_bytes;
    sum->most_tokens = backend_lower_ceiling(sum->most_tokens, part->most_tokens);
    sum->most_slots = backend_lower_ceiling(sum->most_slots, part->most_slots);
}

static bool split_measure(backend *base, const program *code, const step_limits *limits,
                          backend_needs *needs, ingle_error *error) {
    split *self = (split *)base;
    self->code = code;
    *needs = (backend_needs){0};
    EACH_STAGE(stage, self) {
        backend *device = stage->device;
        stage->end_op = stage == last_stage(self) ? code->op_count : stage[1].first_op;
        program_free(&stage->slice);
        if (!program_slice(code, stage->first_op, stage->end_op, &stage->slice, error))
            return false;
        stage->limits = program_limits(&stage->slice, *limits);
        if (!device->type->measure(device, &stage->slice, &stage->limits, &stage->needs, error))
            return false;
        add_needs(needs, &stage->needs);
    }
    return true;
}

static const step_port *find_port(const step_port *ports, size_t count, const char *name) {
    for (size_t i = 0; i < count; i++)
        if (strcmp(ports[i].name, name) == 0)
            return &ports[i];
    return NULL;
}

/* A slice's own ports, which the program lacks, are all OUTPUTs of one slice or another. */
static bool add_ports(split *self, const split_stage *stage) {
    const program *slice = &stage->slice;
    for (const op *source = slice->ops + slice->op_count; source[-1].kind == OP_OUTPUT; source--) {
        program_buffer shape = slice->buffers[source[-1].input.buffer];
        size_t rows = (size_t)step_most_rows(&stage->limits, shape.rows);
        if (find_port(self->ports, self->port_count, source[-1].port.name))
            continue;
        float *values = arena_array(&self->memory, rows * (size_t)shape.width, sizeof *values);
        if (!values)
            return false;
        self->port_widths[self->port_count] = shape.width;
        self->ports[self->port_count++] = (step_port){source[-1].port.name, values};
    }
    return true;
}

static bool take_memory(split *self, const step_limits *limits) {
    const program *code = self->code;
    arena *memory = &self->memory;
    self->ports = arena_array(memory, code->buffer_count + code->op_count, sizeof *self->ports);
    self->tokens = arena_array(memory, (size_t)limits->tokens, sizeof *self->tokens);
    self->drawn = arena_array(memory, (size_t)limits->logits + 1, sizeof *self->drawn);
    self->port_widths = arena_array(memory, code->buffer_count, sizeof *self->port_widths);
    bool ok = self->ports && self->port_widths && self->tokens && self->drawn;
    EACH_STAGE(stage, self) {
        stage->op_seconds = arena_array(memory, stage->slice.op_count, sizeof *stage->op_seconds);
        stage->sequences = arena_array(memory, (size_t)limits->sequences, sizeof *stage->sequences);
        stage->saves = arena_array(memory, (size_t)limits->tokens, sizeof *stage->saves);
        stage->ports = arena_array(memory, code->buffer_count, sizeof *stage->ports);
        ok = ok && stage->op_seconds && stage->sequences && stage->saves && stage->ports &&
             (stage == last_stage(self) || add_ports(self, stage));
    }
    return ok;
}

static bool split_compile(backend *base, const program *code, const step_limits *limits,
                          ingle_error *error) {
    split *self = (split *)base;
    if (!split_measure(base, code, limits, &(backend_needs){0}, error))
        return false;
    if (!take_memory(self, limits))
        return error_memory(error);
    base->needs_no_files = true;
    self->has_waves = self->count > 2 && code->ops->kind != OP_INPUT;
    base->overlaps = self->type.sample != NULL;
    EACH_STAGE(stage, self) {
        if (!stage->device->type->compile(stage->device, &stage->slice, &stage->limits, error))
            return false;
        base->needs_no_files &= stage->device->needs_no_files;
        if (stage != last_stage(self)) /* each wave would fetch the experts again */
            self->has_waves &= waves_suit(&stage->slice) && !stage->device->offloads_experts;
    }
    if (program_part_end(code, PART_MODEL) < code->op_count) /* it has a draft head */
        base->overlaps = last_stage(self)->device->overlaps;
    return true;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static bool is_sound(const split *self) {
    return self->failure.status == INGLE_OK;
}

/* Counting from its end, a slice has the program's ops in order, less some KV_WRITEs. */
static void add_seconds(const split *self, const split_stage *stage, double *op_seconds) {
    size_t own = stage->slice.op_count;
    while (stage->end_op < self->code->op_count && stage->slice.ops[own - 1].kind == OP_OUTPUT)
        own--;
    for (size_t i = stage->end_op; i-- > stage->first_op && own > 0;)
        if (self->code->ops[i].kind == stage->slice.ops[own - 1].kind)
            op_seconds[i] += stage->op_seconds[--own];
}

static void start_stage(split_stage *stage, const step *batch) {
    stage->batch = *batch;
    stage->batch.expert_hits = stage->batch.expert_misses = 0;
    if (batch->op_seconds)
        stage->batch.op_seconds =
            memset(stage->op_seconds, 0, stage->slice.op_count * sizeof *stage->op_seconds);
    stage->device->type->submit(stage->device, &stage->batch);
}

static void end_stage(split *self, split_stage *stage, step *batch) {
    (void)stage->device->type->wait(stage->device, &stage->batch, &self->failure);
    batch->expert_hits += stage->batch.expert_hits;
    batch->expert_misses += stage->batch.expert_misses;
    if (batch->op_seconds)
        add_seconds(self, stage, batch->op_seconds);
}

/* Ends the steps on the last device, up to and with `batch`, or all of them if that is NULL. */
static void end_running(split *self, const step *batch) {
    split_stage *last = last_stage(self);
    while (self->running[0] && (!batch || batch == self->running[0] || batch == self->running[1])) {
        step *first = self->running[0];
        self->running[0] = self->running[1];
        self->running[1] = NULL;
        if (first->part == PART_MODEL)
            end_stage(self, last, first);
        else
            (void)last->device->type->wait(last->device, first, &self->failure);
        for (int32_t i = 0; i < first->logits_count; i++)
            self->drawn[i] = MAX(first->outputs[i].token, 0);
    }
}

/* The step as the devices get it. One with pending tokens must wait for the step before. */
static step complete(split *self, const step *batch) {
    step whole = *batch;
    for (int32_t row = 0; batch->tokens && row < batch->token_count; row++) {
        int32_t token = batch->tokens[row];
        if (token < 0)
            end_running(self, NULL);
        self->tokens[row] = token < 0 ? self->drawn[~token] : token;
        whole.tokens = self->tokens;
    }
    whole.ports = self->ports;
    whole.port_count = self->port_count;
    for (size_t i = 0; i < batch->port_count && i < self->code->op_count; i++)
        self->ports[whole.port_count++] = batch->ports[i];
    return whole;
}

static step wave_of(const split *self, split_stage *stage, const step *whole, int32_t first,
                    int32_t end) {
    if (end - first == whole->token_count)
        return *whole;
    step wave =
        waves_cut(whole, self->code->state_count > 0, first, end, stage->sequences, stage->saves);
    for (size_t i = 0; i < self->port_count; i++)
        stage->ports[i] =
            (step_port){self->ports[i].name,
                        self->ports[i].rows + (size_t)first * (size_t)self->port_widths[i]};
    wave.ports = stage->ports;
    wave.port_count = self->port_count;
    return wave;
}

/* All but the last device. The first starts last, as it is the one that may be a CPU. */
static void run_front(split *self, const step *whole, step *batch) {
    int32_t starts[MOST_WAVES + 1] = {0, whole->token_count};
    int32_t waves = self->has_waves ? waves_plan(whole, self->code->state_count > 0, starts) : 1;
    for (int32_t tick = 0; tick < waves + self->count - 2 && is_sound(self); tick++) {
        int32_t least = MAX(tick - waves + 1, 0), most = MIN(tick, self->count - 2);
        for (int32_t at = most; at >= least; at--) {
            split_stage *stage = &self->stages[at];
            step wave = wave_of(self, stage, whole, starts[tick - at], starts[tick - at + 1]);
            start_stage(stage, &wave);
            if (stage->device->type->sample)
                stage->device->type->sample(stage->device, &stage->batch);
        }
        for (int32_t at = least; at <= most; at++)
            end_stage(self, &self->stages[at], batch);
    }
}

/* A draft head's steps go straight to the last device, pending tokens and all. */
static void split_submit(void *base, step *batch) {
    split *self = base;
    split_stage *last = last_stage(self);
    step whole;
    if (batch->part == PART_MODEL) {
        whole = complete(self, batch);
        run_front(self, &whole, batch);
        end_running(self, NULL); /* a device has room for one step's inputs */
    }
    if (!is_sound(self))
        return;
    if (batch->part == PART_MODEL)
        start_stage(last, &whole);
    else
        last->device->type->submit(last->device, batch);
    if (batch->part != PART_FILL)
        self->running[self->running[0] != NULL] = batch;
}

static void split_sample(void *base, step *batch) {
    split *self = base;
    split_stage *last = last_stage(self);
    if (batch == self->running[0] || batch == self->running[1])
        last->device->type->sample(last->device, batch->part == PART_MODEL ? &last->batch : batch);
}

static bool split_wait(void *base, step *batch, ingle_error *error) {
    split *self = base;
    backend *last = last_stage(self)->device;
    if (batch->part == PART_FILL && is_sound(self))
        (void)last->type->wait(last, batch, &self->failure);
    end_running(self, batch);
    return error_pass(&self->failure, error);
}

/* Each item is every device's part of it, in turn. */
static bool split_transfer(void *base, const step_transfer *copy, ingle_error *error) {
    split *self = base;
    uint8_t *host = copy->bytes;
    for (int32_t at = 0; at < copy->count; at++)
        EACH_STAGE(stage, self) {
            uint64_t bytes = backend_transfer_bytes(&stage->needs, &stage->limits, copy->pool);
            step_transfer part = {copy->pool, &copy->numbers[at], 1, host, copy->to_device};
            if (bytes && !stage->device->type->transfer(stage->device, &part, error))
                return false;
            host += bytes;
        }
    return true;
}

/* ---- Opening --------------------------------------------------------------------------------- */

static uint64_t hash_text(uint64_t hash, const char *text) {
    while (*text)
        hash = hash_add(hash, (uint8_t)*text++);
    return hash;
}

/* The last device comes first, as it is the GPU if only one is. */
static void describe(split *self) {
    backend *base = &self->base;
    buffer text = {0};
    uint64_t hash = 0;
    buffer_add_string(&text, last_stage(self)->device->description);
    EACH_STAGE(stage, self) {
        const backend *device = stage->device;
        if (stage != last_stage(self))
            buffer_add_format(&text, " + %s", device->type->name);
        hash = hash_text(hash_text(hash, device->description), device->identity);
        hash = hash_add(hash_add(hash, stage->first_op), device->offloads_experts);
        base->maps_experts |= device->maps_experts;
        base->advice.flops = MIN(base->advice.flops, device->advice.flops * self->count);
    }
    snprintf(base->description, sizeof base->description, "%s", buffer_string(&text));
    snprintf(base->identity, sizeof base->identity, "%016" PRIx64, hash);
    buffer_free(&text);
}

backend *split_open(const split_share *shares, int32_t count, ingle_error *error) {
    split *self = mem_array(1, sizeof *self);
    if (!self) {
        for (int32_t i = 0; i < count; i++)
            backend_close(shares[i].device);
        (void)error_memory(error);
        return NULL;
    }
    const backend *last = shares[count - 1].device;
    self->type = (backend_type){.name = "split",
                                .measure = split_measure,
                                .compile = split_compile,
                                .submit = split_submit,
                                .sample = last->type->sample ? split_sample : NULL,
                                .wait = split_wait,
                                .transfer = split_transfer,
                                .close = split_close,
                                .features = last->type->features};
    self->base = (backend){&self->type, .advice = last->advice, .memory_cap = last->memory_cap};
    self->count = count;
    for (int32_t i = 0; i < count; i++) {
        self->stages[i] = (split_stage){shares[i].device, shares[i].first_op};
        if (!shares[i].device->type->transfer)
            self->type.transfer = NULL;
    }
    describe(self);
    return &self->base;
}

bool split_next_name(const char **list, char *name, size_t size) {
    if (!*list)
        return false;
    const char *start = *list + strspn(*list, " ");
    size_t length = strcspn(start, ",");
    *list = start[length] ? start + length + 1 : NULL;
    while (length > 0 && start[length - 1] == ' ')
        length--;
    snprintf(name, size, "%.*s", (int)length, start);
    return true;
}
