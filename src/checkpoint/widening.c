#include "checkpoint/widening.h"

#include "base/memory.h"
#include "checkpoint/packed.h"

static size_t scratch_bytes(const weight *matrix) {
    return weight_scratch_bytes(matrix->packed);
}

static void read_row(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    enum { RUN = 256 };
    const weight *from = matrix->packed;
    const int32_t *order = from->input_order;
    weight_row found = weight_read_row(from, row, scratch);
    for (size_t at = 0; at < (size_t)from->columns; at += RUN) {
        float values[RUN];
        size_t count = MIN(RUN, (size_t)from->columns - at);
        format_decode(from->format, found, at, count, values);
        for (size_t i = 0; i < count; i++)
            float_store(matrix->format.type, draft.values, order ? (size_t)order[at + i] : at + i,
                        values[i]);
    }
}

static void forget_rows(const weight *matrix, int32_t first, int32_t count) {
    weight_forget_rows(matrix->packed, first, count);
}

const weight *view_widen(checkpoint *source, const weight *from, float_type type) {
    static const weight_packing packing = {scratch_bytes, read_row, forget_rows};
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (matrix)
        *matrix = (weight){from->name,      from->rows,          from->columns, {type},
                           WEIGHT_REPACKED, .packing = &packing, .packed = from};
    return matrix;
}

void view_make_alike(checkpoint *source, const weight **modules, int32_t count) {
    bool is_repacked = false, differ = false;
    for (int32_t i = 0; checkpoint_ok(source) && i < count; i++) {
        is_repacked |= modules[i]->source == WEIGHT_REPACKED;
        differ |= modules[i]->input_order || !formats_equal(modules[i]->format, modules[0]->format);
    }
    for (int32_t i = 0; is_repacked && differ && i < count; i++)
        modules[i] = view_widen(source, modules[i], FLOAT_F32);
}

static bool has_order(const weight *matrix, const int32_t *order) {
    const int32_t *own = matrix->input_order;
    return own == order ||
           (own && order && memcmp(own, order, (size_t)matrix->columns * sizeof *own) == 0);
}

bool view_align_experts(checkpoint *source, const weight **gates, const weight **ups,
                        const weight **downs, int32_t count, const int32_t **order) {
    if (!checkpoint_ok(source))
        return false;
    const int32_t *shared = gates[0]->input_order;
    for (int32_t i = 0; i < count; i++)
        if (!has_order(gates[i], shared) || !has_order(ups[i], shared) ||
            !formats_equal(gates[i]->format, gates[0]->format) ||
            !formats_equal(ups[i]->format, ups[0]->format) ||
            !formats_equal(downs[i]->format, downs[0]->format))
            return false;
    for (int32_t i = 0; i < count; i++) {
        const int32_t *inner = downs[i]->input_order;
        weight *down = inner ? checkpoint_allocate(source, 1, sizeof *down) : NULL;
        if (!down)
            continue;
        *down = *downs[i];
        down->input_order = NULL;
        downs[i] = down;
        gates[i] = packed_reorder_rows(source, gates[i], inner);
        ups[i] = packed_reorder_rows(source, ups[i], inner);
    }
    *order = shared;
    return true;
}
