/* The three forms that an adapter of routed experts has: mlx-lm's stacks, a module for each expert,
 * and PEFT's two factors for each tensor of fused experts. */
#include "checkpoint/lora/adapter.h"

#include "base/memory.h"

#include <stdio.h>

#define INNER ".base_layer" /* of two tensors in one module, the first is wrapped by the second */

bool adapter_is_fused(const char *module) {
    return string_ends_with(module, ".experts") || string_ends_with(module, ".experts" INNER);
}

bool adapter_is_routed(const char *module) {
    return adapter_is_fused(module) || strstr(module, ".experts.") ||
           strstr(module, ".switch_mlp.");
}

/* Zeros. NULL after any error. */
static adapter_module *new_stack(const lora_adapter *self, expert_stack about, int32_t rank) {
    const int32_t *sizes = about.shape.sizes;
    size_t lines = (size_t)sizes[0] * (size_t)rank;
    if (rank > INGLE_MAX_LORA_RANK)
        adapter_fail(self, INGLE_ERROR_LIMIT, "%s has rank %d, and the limit is %d", about.module,
                     rank, INGLE_MAX_LORA_RANK);
    adapter_module made = {.members = sizes[0], sizes[1], sizes[2], rank};
    made.down = checkpoint_allocate(self->source, lines, (size_t)made.columns * sizeof(float));
    made.up = checkpoint_allocate(self->source, lines, (size_t)made.rows * sizeof(float));
    adapter_module *kept = checkpoint_allocate(self->source, 1, sizeof *kept);
    if (kept)
        *kept = made;
    return kept;
}

/* Its members become the stack's from `first` on. */
static void copy_members(const lora_adapter *self, const adapter_module *from,
                         adapter_module *stack, int32_t first) {
    if (from->magnitudes || from->bias)
        adapter_fail(self, INGLE_ERROR_UNSUPPORTED,
                     "it has DoRA or a bias on the routed expert %s, which ingle lacks",
                     from->name);
    size_t rank = (size_t)from->rank, wider = (size_t)stack->rank;
    size_t rows = (size_t)from->rows, columns = (size_t)from->columns;
    for (size_t i = 0; !self->source->only_sizes && i < (size_t)from->members; i++) {
        size_t member = (size_t)first + i;
        memcpy(stack->down + member * wider * columns, from->down + i * rank * columns,
               rank * columns * sizeof(float));
        for (size_t row = 0; row < rows; row++)
            memcpy(stack->up + (member * rows + row) * wider, from->up + (i * rows + row) * rank,
                   rank * sizeof(float));
    }
}

static const adapter_module *gather_stack(const lora_adapter *self, expert_stack about) {
    char name[2 * CHECKPOINT_NAME_BYTES];
    snprintf(name, sizeof name, "%s.%s", about.mlx_module, about.part);
    const adapter_module *from = adapter_use(self, name, about.shape);
    adapter_module *stack = from ? new_stack(self, about, from->rank) : NULL;
    if (stack)
        copy_members(self, from, stack, 0);
    return stack;
}

static const adapter_module *use_expert(const lora_adapter *self, expert_stack about,
                                        int32_t expert) {
    char name[2 * CHECKPOINT_NAME_BYTES];
    snprintf(name, sizeof name, "%s.%d.%s", about.module, expert, about.part);
    return adapter_use(self, name, SHAPE(about.shape.sizes[1], about.shape.sizes[2]));
}

/* Experts of a lower rank, or of none, are padded with zeros. */
static const adapter_module *gather_modules(const lora_adapter *self, expert_stack about) {
    int32_t rank = 0;
    for (int32_t expert = 0; expert < about.shape.sizes[0]; expert++) {
        const adapter_module *from = use_expert(self, about, expert);
        rank = from ? MAX(rank, from->rank) : rank;
    }
    adapter_module *stack = rank ? new_stack(self, about, rank) : NULL;
    for (int32_t expert = 0; stack && expert < stack->members; expert++) {
        const adapter_module *from = use_expert(self, about, expert);
        if (from)
            copy_members(self, from, stack, expert);
    }
    return stack;
}

/* ---- Fused experts ------------------------------------------------------------------------------
 *
 * A is [expert][rank][a] and B is [b][rank][expert]. As a rule a counts the inputs and b the
 * outputs, but in some families and versions of PEFT they are flipped. */

typedef struct fused_tensor {
    int32_t outputs, inputs;
    adapter_module *module; /* or NULL */
} fused_tensor;

static bool is_upright(fused_tensor self) {
    return self.module->rows == self.outputs && self.module->columns == self.inputs;
}

static bool is_flipped(fused_tensor self) {
    return self.module->rows == self.inputs && self.module->columns == self.outputs;
}

/* Their shapes tell the layer's two tensors apart. */
static fused_tensor find_fused(const lora_adapter *self, expert_stack about, int32_t outputs,
                               int32_t inputs) {
    char inner[2 * CHECKPOINT_NAME_BYTES];
    snprintf(inner, sizeof inner, "%s" INNER, about.module);
    const char *names[] = {inner, about.module};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        fused_tensor found = {outputs, inputs, adapter_find(self, names[i])};
        if (found.module && (is_upright(found) || is_flipped(found)))
            return found;
    }
    return (fused_tensor){0};
}

/* The two cannot both be square. Interleaved experts are upright in every version. */
static bool judge_flipped(const lora_adapter *self, expert_stack about, fused_tensor own,
                          fused_tensor other) {
    if (own.inputs == own.outputs && !other.module && !about.interleaved)
        adapter_fail(self, INGLE_ERROR_UNSUPPORTED,
                     "it adapts one square tensor of %s, and so does not show which way round it "
                     "is; merge it into its base model with PEFT's merge_and_unload",
                     about.module);
    return own.inputs != own.outputs ? is_flipped(own) : other.module && is_flipped(other);
}

static float read_fused_scale(const lora_adapter *self, const adapter_module *module,
                              const char *tensor_name, int32_t rank) {
    size_t size =
        strlen(module->path) - (string_ends_with(module->path, INNER) ? strlen(INNER) : 0);
    char *path = string_format("%.*s.%s", (int)size, module->path, tensor_name);
    if (!path)
        fault_set(&self->source->fault, INGLE_ERROR_MEMORY, "out of memory");
    float scale = path ? adapter_read_scale(self, path, rank) : 0;
    free(path);
    return scale;
}

/* An item of A, or else of B. */
static float fused_item(const adapter_module *from, const adapter_module *stack, bool is_a,
                        size_t expert, size_t k, size_t at) {
    size_t rank = (size_t)stack->rank;
    return is_a ? from->down[(expert * rank + k) * (size_t)from->columns + at]
                : from->up[(at * rank + k) * (size_t)stack->members + expert];
}

static void copy_fused(const adapter_module *from, bool flipped, row_pattern rows, float scale,
                       adapter_module *stack) {
    float *down = stack->down, *up = stack->up;
    for (size_t expert = 0; expert < (size_t)stack->members; expert++) {
        for (size_t k = 0; k < (size_t)stack->rank; k++)
            for (size_t column = 0; column < (size_t)stack->columns; column++)
                *down++ = fused_item(from, stack, !flipped, expert, k, column);
        for (int32_t row = 0; row < stack->rows; row++)
            for (size_t k = 0; k < (size_t)stack->rank; k++)
                *up++ = scale *
                        fused_item(from, stack, flipped, expert, k, (size_t)pattern_row(rows, row));
    }
}

static const adapter_module *gather_fused(const lora_adapter *self, expert_stack about) {
    const int32_t *sizes = about.shape.sizes;
    bool is_down = strcmp(about.part, "down_proj") == 0, is_up = strcmp(about.part, "up_proj") == 0;
    int32_t hidden = sizes[is_down ? 1 : 2], width = sizes[is_down ? 2 : 1];
    fused_tensor both[] = {find_fused(self, about, 2 * width, hidden),
                           find_fused(self, about, hidden, width)};
    adapter_module *from = both[is_down].module;
    if (!from || from->rank % sizes[0])
        return NULL;
    from->is_used = true;
    int32_t rank = from->rank / sizes[0], run = about.interleaved ? 1 : width;
    bool flipped = judge_flipped(self, about, both[is_down], both[!is_down]);
    float scale = read_fused_scale(self, from, is_down ? "down_proj" : "gate_up_proj", rank);
    adapter_module *stack = new_stack(self, about, rank);
    if (stack && !self->source->only_sizes)
        copy_fused(from, flipped, is_down ? EVERY_ROW : (row_pattern){run, 2 * run, is_up * run},
                   scale, stack);
    return stack;
}

const adapter_module *adapter_gather(const lora_adapter *self, expert_stack about) {
    const adapter_module *found = gather_stack(self, about);
    found = found ? found : gather_modules(self, about);
    return found ? found : gather_fused(self, about);
}
