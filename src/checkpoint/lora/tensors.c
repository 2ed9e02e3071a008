/* What each tensor of an adapter is, and reading the factors out of each of their layouts. */
#include "checkpoint/lora/tensors.h"

#include "base/memory.h"
#include "checkpoint/names.h"

#include <math.h>

enum { MAX_SIZE = 1 << 24 };

typedef enum role { ROLE_A, ROLE_B, ROLE_BIAS, ROLE_MAGNITUDES, ROLE_COUNT } role;

/* What follows a module's name. "default" is there if a state dict was saved as it stood. */
static const struct {
    const char *text;
    role kind;
} endings[] = {
    {".lora_A.weight", ROLE_A},
    {".lora_A.default.weight", ROLE_A},
    {".lora_embedding_A", ROLE_A},
    {".lora_embedding_A.default", ROLE_A},
    {".lora_a", ROLE_A},
    {".lora_B.weight", ROLE_B},
    {".lora_B.default.weight", ROLE_B},
    {".lora_embedding_B", ROLE_B},
    {".lora_embedding_B.default", ROLE_B},
    {".lora_b", ROLE_B},
    {".lora_B.bias", ROLE_BIAS},
    {".lora_B.default.bias", ROLE_BIAS},
    {".lora_magnitude_vector", ROLE_MAGNITUDES},
    {".lora_magnitude_vector.weight", ROLE_MAGNITUDES},
    {".lora_magnitude_vector.default.weight", ROLE_MAGNITUDES},
    {".m", ROLE_MAGNITUDES},
};

/* One of a module's tensors. */
typedef struct member {
    const char *name, *module; /* the module's, without its prefix and with it */
    role kind;
    const tensor *values;
} member;

/* ---- Names ----------------------------------------------------------------------------------- */

/* NULL if it is for the other half of the model, or for a part that ingle does not run. */
static const char *own_name(const lora_adapter *self, const char *name) {
    static const char *const parts[] = {"talker.", "code2wav.", "mtp."};
    const char *in_encoder = adapter_encoder_name(name);
    if (in_encoder || self->is_for_encoder)
        return self->is_for_encoder ? in_encoder : NULL;
    name = adapter_short_name(name);
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        if (string_starts_with(name, parts[i]))
            return NULL;
    return name;
}

static void *allocate(const lora_adapter *self, arena *memory, size_t count, size_t item_bytes) {
    void *items = checkpoint_ok(self->source) ? arena_array(memory, count, item_bytes) : NULL;
    if (!items)
        fault_set(&self->source->fault, INGLE_ERROR_MEMORY, "out of memory");
    return items;
}

/* A copy without the `count` bytes at `gap`. */
static const char *cut(lora_adapter *self, const char *name, const char *gap, size_t count) {
    size_t before = (size_t)(gap - name), after = strlen(gap + count);
    char *copy = allocate(self, &self->memory, before + after + 1, 1);
    if (!copy)
        return "";
    memcpy(copy, name, before);
    memcpy(copy + before, gap + count, after + 1);
    return copy;
}

static float_type type_of(const lora_adapter *self, const tensor *values) {
    static const char *const types[] = {
        [FLOAT_F32] = "F32", [FLOAT_F16] = "F16", [FLOAT_BF16] = "BF16"};
    for (size_t type = 0; type < COUNT_OF(types); type++)
        if (strcmp(values->type, types[type]) == 0)
            return (float_type)type;
    adapter_fail(self, INGLE_ERROR_UNSUPPORTED,
                 "tensor %.200s has the type %.20s; save the adapter in F32, F16 or BF16",
                 values->name, values->type);
    return FLOAT_F32;
}

static adapter_whole as_whole(lora_adapter *self, const tensor *values) {
    static const char *const wrappers[] = {".base_layer", ".modules_to_save.default",
                                           ".modules_to_save"};
    const char *name = own_name(self, values->name);
    bool is_frozen = string_ends_with(name, ".base_layer.weight");
    for (size_t i = 0; i < COUNT_OF(wrappers); i++)
        if (strstr(name, wrappers[i]))
            name = cut(self, name, strstr(name, wrappers[i]), strlen(wrappers[i]));
    return (adapter_whole){name, values, type_of(self, values), is_frozen};
}

static bool as_member(lora_adapter *self, const tensor *values, member *found) {
    const char *name = values->name;
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (!string_ends_with(name, endings[i].text))
            continue;
        size_t size = strlen(endings[i].text);
        const char *module = cut(self, name, name + strlen(name) - size, size);
        const char *own = own_name(self, module);
        *found = (member){own ? own : module, module, endings[i].kind, values};
        return true;
    }
    return false;
}

/* Both kinds of item begin with their names. */
static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* ---- Values ---------------------------------------------------------------------------------- */

/* A tensor as `count` matrices of `lines` by `items`, each of which is to be read as it is or
 * transposed. */
typedef struct factor {
    const tensor *values;
    int32_t count, lines, items;
    bool is_transposed;
} factor;

static factor factor_of(const tensor *values, bool is_transposed) {
    bool is_sound = values->rank == 2 || values->rank == 3;
    for (int32_t i = 0; i < values->rank; i++)
        is_sound &= values->shape[i] > 0 && values->shape[i] <= MAX_SIZE;
    if (!is_sound)
        return (factor){values};
    const uint64_t *sizes = values->shape + values->rank - 2;
    return (factor){values, values->rank == 3 ? (int32_t)sizes[-1] : 1, (int32_t)sizes[0],
                    (int32_t)sizes[1], is_transposed};
}

static int32_t rows_of(factor self) {
    return self.is_transposed ? self.items : self.lines;
}

static int32_t columns_of(factor self) {
    return self.is_transposed ? self.lines : self.items;
}

static float *read_factor(const lora_adapter *self, arena *memory, factor from, float scale) {
    float_type type = type_of(self, from.values);
    size_t lines = (size_t)from.lines, items = (size_t)from.items, all = (size_t)from.count * lines;
    float *values = allocate(self, memory, all, items * sizeof *values);
    void *room = values ? mem_array(items, sizeof(float)) : NULL;
    if (!room)
        fault_set(&self->source->fault, INGLE_ERROR_MEMORY, "out of memory");
    bool is_finite = true;
    for (size_t line = 0; room && !self->source->only_sizes && line < all; line++) {
        size_t bytes = items * float_bytes(type), step = from.is_transposed ? lines : 1;
        const uint8_t *stored = ranges_read(from.values->data, line * bytes, bytes, room);
        float *target = values + (from.is_transposed ? line / lines * lines * items + line % lines
                                                     : line * items);
        for (size_t i = 0; i < items; i++) {
            target[i * step] = float_load(type, stored, i) * scale;
            is_finite &= isfinite(target[i * step]) != 0;
        }
    }
    free(room);
    if (!is_finite)
        adapter_fail(self, INGLE_ERROR_FORMAT,
                     "tensor %.200s has values that are not finite, so its training diverged or "
                     "the file is damaged",
                     from.values->name);
    return values;
}

/* NULL if `values` is. */
static float *read_vector(const lora_adapter *self, arena *memory, const tensor *values,
                          const adapter_module *module, float scale) {
    if (!values)
        return NULL;
    if (values->rank != 1 || values->shape[0] != (uint64_t)module->rows || module->members > 1)
        adapter_fail(self, INGLE_ERROR_FORMAT,
                     "tensor %.200s must have one value for each of %d outputs", values->name,
                     module->rows);
    return read_factor(self, memory, (factor){values, 1, 1, module->rows}, scale);
}

/* A is the factor that an input meets first, and so for an embedding it has a row for each token.
 * mlx-lm stores the transposes of PEFT's, except for stacks of experts. */
static void find_factors(const lora_adapter *self, const tensor *const *tensors, bool is_table,
                         factor *down, factor *up) {
    bool is_transposed = is_table != (self->is_mlx && tensors[ROLE_A]->rank == 2);
    *down = factor_of(tensors[is_table ? ROLE_B : ROLE_A], is_transposed);
    *up = factor_of(tensors[is_table ? ROLE_A : ROLE_B], is_transposed);
}

static adapter_module read_module(lora_adapter *self, arena *memory, const member *first,
                                  const tensor *const *tensors) {
    adapter_module module = {first->name, first->module};
    bool is_table = string_starts_with(module.name, EMBEDDING),
         is_fused = adapter_is_fused(module.name);
    if (!tensors[ROLE_A] || !tensors[ROLE_B]) {
        adapter_fail(self, INGLE_ERROR_FORMAT, "it has %.200s, but not both factors of that module",
                     first->values->name);
        return module;
    }
    if ((is_table || is_fused) && (tensors[ROLE_MAGNITUDES] || tensors[ROLE_BIAS]))
        adapter_fail(self, INGLE_ERROR_UNSUPPORTED,
                     "it has DoRA or a bias on %.200s, which ingle lacks", module.name);
    factor down, up;
    find_factors(self, tensors, is_table, &down, &up);
    module = (adapter_module){module.name, module.path,      up.count,
                              rows_of(up), columns_of(down), rows_of(down)};
    if (!down.count || down.count != up.count || (is_fused && up.count > 1) ||
        module.rank != columns_of(up))
        adapter_fail(self, INGLE_ERROR_FORMAT,
                     "the shapes of %.200s and %.200s are not those of two factors",
                     tensors[ROLE_A]->name, tensors[ROLE_B]->name);
    if (!is_fused && module.rank > INGLE_MAX_LORA_RANK)
        adapter_fail(self, INGLE_ERROR_LIMIT, "%.200s has rank %d, and the limit is %d",
                     module.name, module.rank, INGLE_MAX_LORA_RANK);
    if (!checkpoint_ok(self->source))
        return module;
    float scale = is_fused ? 1 : adapter_read_scale(self, module.path, module.rank);
    bool is_routed = adapter_is_routed(module.name); /* and so is to be gathered into a stack */
    memory = is_routed ? &self->memory : memory;
    module.down = read_factor(self, is_routed ? memory : &self->source->memory, down, 1);
    module.up = read_factor(self, memory, up, scale);
    module.bias = read_vector(self, memory, tensors[ROLE_BIAS], &module, scale);
    module.magnitudes = read_vector(self, memory, tensors[ROLE_MAGNITUDES], &module, 1);
    return module;
}

static void refuse_twins(const lora_adapter *self, const tensor *first, const tensor *second) {
    adapter_fail(self, INGLE_ERROR_FORMAT, "tensors %.200s and %.200s are for the same place",
                 first->name, second->name);
}

static void read_modules(lora_adapter *self, arena *memory, const member *members, size_t count) {
    for (size_t first = 0, end = 0; checkpoint_ok(self->source) && first < count; first = end) {
        const tensor *tensors[ROLE_COUNT] = {0};
        for (; end < count && compare_names(&members[end], &members[first]) == 0; end++) {
            if (tensors[members[end].kind])
                refuse_twins(self, tensors[members[end].kind], members[end].values);
            tensors[members[end].kind] = members[end].values;
        }
        self->modules[self->module_count++] = read_module(self, memory, &members[first], tensors);
    }
}

void adapter_read_tensors(lora_adapter *self, arena *memory) {
    const tensor_set *set = &self->tensors;
    member *members = allocate(self, &self->memory, set->count, sizeof *members);
    self->modules = allocate(self, &self->memory, set->count, sizeof *self->modules);
    self->wholes = allocate(self, &self->memory, set->count, sizeof *self->wholes);
    if (!members || !self->modules || !self->wholes)
        return;
    size_t count = 0;
    for (size_t i = 0; i < set->count; i++) {
        if (!own_name(self, set->tensors[i].name))
            continue;
        if (as_member(self, &set->tensors[i], &members[count]))
            count++;
        else
            self->wholes[self->whole_count++] = as_whole(self, &set->tensors[i]);
    }
    if (!count && !self->whole_count && !self->is_for_encoder)
        adapter_fail(self, INGLE_ERROR_FORMAT, "it has no tensor for the language model");
    qsort(members, count, sizeof *members, compare_names);
    qsort(self->wholes, self->whole_count, sizeof *self->wholes, compare_names);
    for (size_t i = 1; i < self->whole_count; i++)
        if (compare_names(&self->wholes[i - 1], &self->wholes[i]) == 0)
            refuse_twins(self, self->wholes[i - 1].values, self->wholes[i].values);
    read_modules(self, memory, members, count);
}
