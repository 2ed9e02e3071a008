#include "checkpoint/block_fp8.h"

#include "base/memory.h"
#include "checkpoint/names.h"
#include "checkpoint/rows.h"
#include "checkpoint/small_floats.h"

#include <stdatomic.h>

static bool divides(const checkpoint *source, const char *key, int32_t side) {
    return json_object_get_int(json_get(source->text.object, key)) % side == 0;
}

int32_t block_fp8_side(const checkpoint *source) {
    const char *inner = config_has(source->text, "moe_intermediate_size") ? "moe_intermediate_size"
                                                                          : "intermediate_size";
    for (int32_t side = MAX_GROUP; side > BLOCK; side /= 2)
        if (divides(source, "hidden_size", side) && divides(source, inner, side))
            return side;
    return BLOCK;
}

bool block_fp8_fits(tensor_shape shape, int32_t side) {
    int32_t rank = shape_rank(shape);
    return (rank == 2 || rank == 3) && shape.sizes[rank - 2] % side == 0 &&
           shape.sizes[rank - 1] % side == 0;
}

/* A band is a row of blocks. The first to read one of its rows finds its factor; threads that do so
 * at once store the same. */
typedef struct bands {
    const weight *floats;
    _Atomic float *factors; /* from a value to its code; 0 until known */
} bands;

static size_t scratch_bytes(const weight *matrix) {
    const bands *self = matrix->packed;
    return (size_t)matrix->columns * sizeof(float) + weight_scratch_bytes(self->floats);
}

static const float *read_floats(const weight *matrix, int32_t row, float *scratch) {
    const bands *self = matrix->packed;
    weight_read_floats(self->floats, row, scratch + matrix->columns, scratch);
    return scratch;
}

static float find_factor(const weight *matrix, int32_t band, void *scratch) {
    float peaks[BLOCK] = {0}, peak = 0;
    for (int32_t row = 0; row < matrix->format.group; row++) {
        const float *values = read_floats(matrix, band * matrix->format.group + row, scratch);
        for (const float *end = values + matrix->columns; values < end; values += BLOCK)
            for (size_t i = 0; i < BLOCK; i++)
                peaks[i] = MAX(peaks[i], fabsf(values[i]));
    }
    for (size_t i = 0; i < BLOCK; i++)
        peak = MAX(peak, peaks[i]);
    return peak > 0x1p-100f ? 1 / peak * 448 : 1;
}

static void read_row(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    const bands *self = matrix->packed;
    int32_t band = row / matrix->format.group;
    size_t columns = (size_t)matrix->columns;
    float factor = self->factors[band];
    if (factor == 0)
        self->factors[band] = factor = find_factor(matrix, band, scratch);
    const float *values = read_floats(matrix, row, scratch);
    for (size_t at = 0; at < columns; at++)
        draft.values[at] = float_to_e4m3(values[at] * factor);
    for (size_t block = 0; block < columns / (size_t)matrix->format.group; block++)
        float_store(FLOAT_F32, draft.scales, block, 1 / factor);
}

static void forget_rows(const weight *matrix, int32_t first, int32_t count) {
    const bands *self = matrix->packed;
    weight_forget_rows(self->floats, first, count);
}

/* Random codes are quicker to make up than to round. The row's first scale serves all of it. */
static void invent_row(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    const bands *self = matrix->packed;
    weight codes = *self->floats;
    codes.format = matrix->format;
    weight_row found = weight_read_row(&codes, row, scratch);
    memcpy(draft.values, found.values, (size_t)matrix->columns);
    for (size_t block = 0; block < (size_t)(matrix->columns / matrix->format.group); block++)
        memcpy(draft.scales + block * sizeof(float), found.scales, sizeof(float));
}

const weight *block_fp8_round(checkpoint *source, const weight *floats, int32_t side) {
    static const weight_packing rounding = {scratch_bytes, read_row, forget_rows},
                                inventing = {scratch_bytes, invent_row, forget_rows};
    bands *self = checkpoint_allocate(source, 1, sizeof *self);
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (!self || !matrix)
        return NULL;
    *self = (bands){
        floats, checkpoint_allocate(source, (size_t)(floats->rows / side), sizeof *self->factors)};
    *matrix = (weight){
        floats->name,    floats->rows,
        floats->columns, block_fp8_format(side),
        WEIGHT_REPACKED, .packing = floats->source == WEIGHT_RANDOM ? &inventing : &rounding,
        .packed = self};
    return checkpoint_ok(source) ? matrix : NULL;
}
