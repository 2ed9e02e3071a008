#include "device/scope.h"

#include "base/memory.h"

/* Kernels for long rows differ, but no further from the last of these on. */
enum { USE_TABLE, USE_EXPERTS, USE_SHORTEST, SHORTEST_COLUMNS = 256 };

static int32_t least_group(format_id id) {
    return MIN(format_table[id].block, format_table[id].group);
}

static void add_use(test_scope *self, weight_format format, int32_t use) {
    int32_t doublings = 0;
    while (doublings + 1 < SCOPE_GROUPS && least_group(format.id) << doublings < format.group)
        doublings++;
    int32_t kind = (int32_t)format.id * SCOPE_TYPES + (int32_t)format.type;
    self->has[1 + (kind * SCOPE_GROUPS + doublings) * SCOPE_USES + use] = true;
}

probe scope_probe(int32_t part) {
    int32_t use = (part - 1) % SCOPE_USES, index = (part - 1) / SCOPE_USES;
    format_id id = (format_id)(index / SCOPE_GROUPS / SCOPE_TYPES);
    weight_format format = {(float_type)(index / SCOPE_GROUPS % SCOPE_TYPES), id,
                            least_group(id) << index % SCOPE_GROUPS};
    if (use < USE_SHORTEST)
        return use == USE_TABLE ? table_probe(format) : experts_probe(format);
    return matmul_probe(format, SHORTEST_COLUMNS << (use - USE_SHORTEST));
}

void scope_add_examples(test_scope *self) {
    self->has[SCOPE_OPS] = true;
    for (int32_t i = 0; i < FORMAT_EXAMPLES; i++)
        add_use(self, format_example(i), USE_SHORTEST);
}

static int32_t matmul_use(int32_t columns) {
    int32_t use = USE_SHORTEST;
    while (use + 1 < SCOPE_USES && columns >= SHORTEST_COLUMNS << (use + 1 - USE_SHORTEST))
        use++;
    return use;
}

/* Matmuls by head run the kernels of experts. */
void scope_add_program(test_scope *self, const program *code) {
    self->has[SCOPE_OPS] = true;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++) {
        const weight *matrices[MATMUL_MAX_PARTS];
        for (int32_t i = op_weights(source, matrices); i-- > 0;) {
            weight_format format = matrices[i]->format;
            add_use(self, format,
                    source->kind == OP_EMBED ? USE_TABLE : matmul_use(matrices[i]->columns));
            if (source->kind == OP_EXPERTS || source->kind == OP_HEADS)
                add_use(self, format, USE_EXPERTS);
        }
    }
}

int32_t scope_count(const test_scope *self) {
    int32_t count = 0;
    for (int32_t part = 0; part < SCOPE_PARTS; part++)
        count += self->has[part];
    return count;
}
