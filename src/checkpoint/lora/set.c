#include "checkpoint/lora/set.h"

#include "base/memory.h"
#include "checkpoint/names.h"

#include <stdio.h>

/* A row of a frozen copy is the base model's if its error is within this share of its length. */
#define FLOAT_DRIFT 0.01f
#define QUANTIZED_DRIFT 0.5f

/* Only then can the weights themselves change, as every sequence gets it. */
static bool has_one_for_all(const adapter_set *self) {
    return self->count == 1 && !self->loras->name;
}

static const weight *keep(checkpoint *source, weight made) {
    weight *kept = checkpoint_allocate(source, 1, sizeof *kept);
    if (kept)
        *kept = made;
    return kept;
}

/* ---- Whole tensors --------------------------------------------------------------------------- */

static adapter_whole *find_whole(const lora_adapter *own, const char *name) {
    char weight_name[CHECKPOINT_NAME_BYTES + sizeof ".weight"];
    snprintf(weight_name, sizeof weight_name, "%s.weight", name);
    adapter_whole *found = adapter_find_whole(own, weight_name);
    return found ? found : adapter_find_whole(own, name);
}

static void check_shape(const lora_adapter *own, const tensor *values, tensor_shape shape) {
    bool same = values->rank == shape_rank(shape);
    buffer has = {0}, wanted = {0};
    for (int32_t i = 0; i < values->rank; i++) {
        same = same && values->shape[i] == (uint64_t)shape.sizes[i];
        buffer_add_format(&has, "%s%llu", i ? ", " : "", (unsigned long long)values->shape[i]);
    }
    for (int32_t i = 0; i < shape_rank(shape); i++)
        buffer_add_format(&wanted, "%s%d", i ? ", " : "", shape.sizes[i]);
    if (!same)
        adapter_misfit(own, "its %.200s has the shape [%s], but the model's is [%s]", values->name,
                       buffer_string(&has), buffer_string(&wanted));
    buffer_free(&has);
    buffer_free(&wanted);
}

static bool is_copy(checkpoint *source, const weight *copy, const weight *stored) {
    if (source->only_sizes || !source->has_files)
        return true;
    void *own_room = mem_array(adapter_row_bytes(copy), 1);
    void *other_room = mem_array(adapter_row_bytes(stored), 1);
    float drift = format_is_quantized(stored->format) ? QUANTIZED_DRIFT : FLOAT_DRIFT;
    bool same = own_room && other_room;
    if (!same)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    for (int32_t row = 0; same && row < stored->rows; row++) {
        const float *own = adapter_read_row(copy, NULL, row, own_room);
        const float *other = adapter_read_row(stored, stored->input_order, row, other_room);
        float error = 0, length = 0;
        for (int32_t i = 0; i < stored->columns; i++) {
            error += (own[i] - other[i]) * (own[i] - other[i]);
            length += own[i] * own[i];
        }
        /* Untrained rows can be too small for a 16-bit float. */
        same = error <= drift * drift * length + 1e-12f * (float)stored->columns;
    }
    weight_forget_rows(copy, 0, copy->rows);
    free(own_room);
    free(other_room);
    return same;
}

/* Converters fold constants into some gains, and an adapter's own would lack them. */
static bool is_as_trained(const checkpoint *source, const char *name, const weight *stored) {
    return stored->columns > 1 || string_ends_with(name, ".bias") ||
           (!source->gguf && !source->mlx_adds_offsets);
}

/* Returns `stored`, or the adapter's tensor in its place. */
static const weight *replace(const adapter_set *self, const lora_adapter *own, const char *name,
                             tensor_shape shape, const weight *stored) {
    adapter_whole *whole = find_whole(own, name);
    if (!whole)
        return stored;
    whole->is_used = true;
    check_shape(own, whole->values, shape);
    weight made = {stored->name,  stored->rows,          stored->columns, {whole->type},
                   WEIGHT_STORED, {whole->values->data}, .mapped = true};
    if (!checkpoint_ok(self->source) || (whole->is_frozen && is_copy(self->source, &made, stored)))
        return stored;
    if (!is_as_trained(self->source, name, stored))
        adapter_fail(own, INGLE_ERROR_UNSUPPORTED,
                     "it replaces %s, which ingle cannot do in this checkpoint; merge it into its "
                     "base model with PEFT or mlx-lm",
                     whole->name);
    if (!has_one_for_all(self))
        adapter_fail(own, INGLE_ERROR_UNSUPPORTED,
                     "it replaces all of %s, so it cannot share the model with requests that do "
                     "without it; run it alone, or merge it with `ingle quantize --lora`",
                     whole->name);
    return keep(self->source, made);
}

/* ---- Merging --------------------------------------------------------------------------------- */

static size_t merged_scratch_bytes(const weight *matrix) {
    return adapter_row_bytes(matrix->from);
}

static void read_merged(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    float *values = adapter_read_row(matrix->from, matrix->from->input_order, row, scratch);
    float gain = matrix->packed ? adapter_add_row(matrix->packed, row, values) : 1;
    for (size_t i = 0; i < (size_t)matrix->columns; i++)
        float_store(matrix->format.type, draft.values, i, values[i] * gain);
}

static void forget_merged(const weight *matrix, int32_t first, int32_t count) {
    weight_forget_rows(matrix->from, first, count);
}

static const weight_packing merging = {merged_scratch_bytes, read_merged, forget_merged};

/* Whether a matrix that the adapter leaves alone is written as it is: gpt-oss's own experts, as
 * they are without an adapter, and MLX's codes, unless fewer bits are asked for or none. */
static bool can_stay(const adapter_set *self, const weight *stored) {
    const checkpoint *source = self->source;
    if (!format_is_quantized(stored->format) ||
        (!source->quantization.object && !source->quantizer))
        return true;
    return self->use == LORA_MERGE && !source->quantizer && !source->rounding->rule_count &&
           format_bits(stored->format) <= format_bits(source->rounding->usual);
}

/* The result is floats, of the base's type where it has one. `module` lasts, and may be NULL. */
static const weight *merged(checkpoint *source, const weight *stored,
                            const adapter_module *module) {
    bool has_type = !format_is_quantized(stored->format) ||
                    (source->quantization.object && format_mode(stored->format) == MODE_AFFINE);
    return keep(source, (weight){stored->name,
                                 stored->rows,
                                 stored->columns,
                                 {has_type ? stored->format.type : FLOAT_BF16},
                                 WEIGHT_REPACKED,
                                 .from = stored,
                                 .packing = &merging,
                                 .packed = module});
}

static const weight *merge(const adapter_set *self, const char *name, tensor_shape shape,
                           const weight *stored) {
    const lora_adapter *own = self->adapters;
    const adapter_module *module = adapter_is_routed(name) ? NULL : adapter_use(own, name, shape);
    if (!module)
        return can_stay(self, stored) ? stored : merged(self->source, stored, NULL);
    if (module->bias)
        adapter_fail(own, INGLE_ERROR_UNSUPPORTED,
                     "ingle cannot merge the lora_bias of %s; use the adapter as it is", name);
    adapter_module *copy = checkpoint_allocate(self->source, 1, sizeof *copy);
    if (copy)
        *copy = *module;
    return merged(self->source, stored, copy);
}

static const weight *merge_experts(void *context, expert_stack about, const weight *stack) {
    const adapter_set *self = context;
    const adapter_module *module = adapter_gather(self->adapters, about);
    return module ? merged(self->source, stack, module) : stack;
}

/* ---- The checkpoint's hook ------------------------------------------------------------------- */

static const weight *note_experts(void *context, expert_stack about, const weight *stack) {
    adapter_set *self = context;
    if (!MEM_GROW(self->stacks, self->stack_capacity, self->stack_count + self->count))
        fault_set(&self->source->fault, INGLE_ERROR_MEMORY, "out of memory");
    for (size_t i = 0; checkpoint_ok(self->source) && i < self->count; i++)
        self->stacks[self->stack_count++] = adapter_gather(&self->adapters[i], about);
    return stack;
}

static bool adapts_experts(const adapter_set *self) {
    for (const lora_adapter *own = self->adapters; own < self->adapters + self->count; own++)
        for (size_t i = 0; i < own->module_count; i++)
            if (adapter_is_routed(own->modules[i].name))
                return true;
    return false;
}

/* PEFT leaves a tied head alone when it adapts the embedding, unless it is told otherwise. */
static void note_embedding(adapter_set *self, const weight *stored, const weight *replaced) {
    const lora_adapter *own = self->adapters;
    const adapter_whole *whole = find_whole(own, EMBEDDING);
    bool is_shared = own->ties || (whole && whole->is_frozen);
    self->embedding = is_shared ? replaced : stored;
    self->unties = self->embedding != replaced ||
                   (self->use != LORA_RUN &&
                    (adapter_find(own, HEAD) || (!own->ties && adapter_find(own, EMBEDDING))));
}

static const weight *amend(void *context, const char *name, tensor_shape shape,
                           const weight *stored) {
    adapter_set *self = context;
    bool is_tied = !stored;
    const weight *found = is_tied ? self->embedding : stored;
    for (size_t i = 0; found && i < self->count; i++)
        found = replace(self, &self->adapters[i], name, shape, found);
    if (strcmp(name, EMBEDDING) == 0)
        note_embedding(self, stored, found);
    if (!found || (is_tied && found == self->embedding && !self->unties))
        return NULL;
    if (is_tied && found == self->embedding) /* entries are told apart by their weights */
        found = keep(self->source, *found);
    bool merges = found && self->use != LORA_RUN && shape_rank(shape) > 1 && found->columns > 1;
    return merges ? merge(self, name, shape, found) : found;
}

/* ---- A vision encoder ------------------------------------------------------------------------ */

static const weight *amend_encoder(void *context, const char *name, tensor_shape shape,
                                   const weight *stored) {
    const adapter_set *self = context;
    if (!(name = adapter_encoder_name(name)))
        return stored;
    stored = replace(self, self->adapters, name, shape, stored);
    bool merges = stored && shape_rank(shape) == 2 && adapter_find(self->adapters, name);
    return merges ? merge(self, name, shape, stored) : stored;
}

/* Training on text alone leaves the encoder's factors at zero. */
static bool has_effect(const lora_adapter *own) {
    bool has = own->whole_count > 0;
    for (const adapter_module *it = own->modules; it < own->modules + own->module_count; it++) {
        has |= it->bias || it->magnitudes;
        for (size_t i = 0; it->up && i < (size_t)it->rows * (size_t)it->rank; i++)
            has |= it->up[i] != 0;
    }
    return has;
}

/* All requests share an image's features, so an adapter can only be merged. */
static void open_for_encoder(adapter_set *self) {
    for (lora_adapter *own = self->adapters; own < self->adapters + self->count; own++)
        if (!checkpoint_ok(self->source) || !has_effect(own)) {
            own->module_count = 0;
        } else if (has_one_for_all(self)) {
            self->source->amend = amend_encoder;
            self->source->amender = self;
        } else {
            adapter_fail(own, INGLE_ERROR_UNSUPPORTED,
                         "it changes the vision encoder, which all requests share; run it alone, "
                         "or merge it with `ingle quantize --lora`");
        }
}

/* ---- The set --------------------------------------------------------------------------------- */

void adapter_set_open(adapter_set *self, checkpoint *source, const ingle_lora *loras, size_t count,
                      lora_use use) {
    bool merges = use != LORA_RUN;
    *self = (adapter_set){source, loras, .use = use};
    if (!count)
        return;
    if (!(self->adapters = mem_array(count, sizeof *self->adapters))) {
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
        return;
    }
    for (; self->count < count; self->count++)
        adapter_open(&self->adapters[self->count], source, loras[self->count].path, use);
    if (use == LORA_MERGE_ENCODER) {
        open_for_encoder(self);
        return;
    }
    source->amend = amend;
    if (adapts_experts(self))
        source->amend_experts = merges ? merge_experts : note_experts;
    source->amender = self;
    source->dequantizes = merges;
}

static void refuse_unused(const lora_adapter *own, const adapter_module *module) {
    adapter_misfit(own, "it adapts %.200s, of the shape [%d, %d], which is no matrix of the model",
                   module->name, module->rows, module->columns);
}

/* With no files, no vector is ever bound. */
void adapter_set_check_use(const adapter_set *self, adapter_idle_fn *is_idle, const void *context) {
    for (size_t at = 0; at < self->count && checkpoint_ok(self->source); at++) {
        const lora_adapter *own = &self->adapters[at];
        for (size_t i = 0; i < own->module_count; i++)
            if (!own->modules[i].is_used && !is_idle(context, own->modules[i].name))
                refuse_unused(own, &own->modules[i]);
        for (size_t i = 0; self->source->has_files && i < own->whole_count; i++)
            if (!own->wholes[i].is_used && !is_idle(context, own->wholes[i].name))
                adapter_misfit(own, "it has the tensor %.200s, for which the model has no place",
                               own->wholes[i].values->name);
    }
}

/* The checkpoint takes over the file whose tensors may have replaced its own. */
void adapter_set_close(adapter_set *self) {
    tensor_set *from = has_one_for_all(self) ? &self->adapters->tensors : NULL;
    if (from && from->file_count) {
        tensor_set *to = &self->source->tensors;
        if (MEM_GROW(to->files, to->file_capacity, to->file_count + 1))
            to->files[to->file_count++] = from->files[--from->file_count];
        else
            fault_set(&self->source->fault, INGLE_ERROR_MEMORY, "out of memory");
    }
    for (size_t i = 0; i < self->count; i++)
        adapter_close(&self->adapters[i]);
    free(self->adapters);
    free(self->stacks);
    self->source->amend = NULL;
    self->source->amend_experts = NULL;
}
