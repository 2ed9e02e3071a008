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

/* A band is a row of blocks. The first to read one of its rows finds its factors; threads that do
 * so at once store the same. */
typedef struct blocks {
    const weight *floats;
    _Atomic float *factors; /* [band][block]: from a value to its code */
    atomic_bool *is_known;  /* [band] */
} blocks;

static size_t floats_bytes(const weight *matrix) {
    return 2 * (size_t)matrix->columns * sizeof(float);
}

static size_t scratch_bytes(const weight *matrix) {
    const blocks *self = matrix->packed;
    return floats_bytes(matrix) + weight_scratch_bytes(self->floats);
}

static void raise_peaks(float *restrict peaks, const float *restrict values) {
    for (size_t i = 0; i < BLOCK; i++)
        peaks[i] = MAX(peaks[i], fabsf(values[i]));
}

static void find_factors(const weight *matrix, int32_t band, void *scratch,
                         _Atomic float *factors) {
    const blocks *self = matrix->packed;
    int32_t side = matrix->format.group, columns = matrix->columns;
    float *values = scratch, *peaks = values + columns;
    memset(peaks, 0, (size_t)columns * sizeof *peaks);
    for (int32_t row = band * side; row < (band + 1) * side; row++) {
        weight_read_floats(self->floats, row, peaks + columns, values);
        for (int32_t at = 0; at < columns; at += BLOCK)
            raise_peaks(peaks + at, values + at);
    }
    for (int32_t block = 0; block < columns / side; block++) {
        float peak = 0;
        for (int32_t i = 0; i < side; i++)
            peak = MAX(peak, peaks[block * side + i]);
        factors[block] = peak > 0x1p-100f ? 1 / peak * 448 : 1;
    }
    self->is_known[band] = true;
}

static void read_row(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    const blocks *self = matrix->packed;
    size_t side = (size_t)matrix->format.group, count = (size_t)matrix->columns / side;
    int32_t band = row / matrix->format.group;
    _Atomic float *factors = self->factors + (size_t)band * count;
    if (!self->is_known[band])
        find_factors(matrix, band, scratch, factors);
    float *values = scratch;
    weight_read_floats(self->floats, row, (uint8_t *)scratch + floats_bytes(matrix), values);
    for (size_t block = 0; block < count; block++) {
        float factor = factors[block];
        float_store(FLOAT_F32, draft.scales, block, 1 / factor);
        for (size_t at = block * side; at < (block + 1) * side; at++)
            draft.values[at] = float_to_e4m3(values[at] * factor);
    }
}

static void forget_rows(const weight *matrix, int32_t first, int32_t count) {
    const blocks *self = matrix->packed;
    weight_forget_rows(self->floats, first, count);
}

const weight *block_fp8_round(checkpoint *source, const weight *floats, int32_t side) {
    static const weight_packing packing = {scratch_bytes, read_row, forget_rows};
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (matrix && floats->source == WEIGHT_RANDOM) { /* codes are quicker to make up */
        *matrix = *floats;
        matrix->format = block_fp8_format(side);
        return matrix;
    }
    size_t bands = (size_t)(floats->rows / side), count = bands * (size_t)(floats->columns / side);
    blocks *self = checkpoint_allocate(source, 1, sizeof *self);
    if (!self)
        return NULL;
    *self = (blocks){floats, checkpoint_allocate(source, count, sizeof *self->factors),
                     checkpoint_allocate(source, bands, sizeof *self->is_known)};
    *matrix =
        (weight){floats->name,    floats->rows,        floats->columns, block_fp8_format(side),
                 WEIGHT_REPACKED, .packing = &packing, .packed = self};
    return checkpoint_ok(source) ? matrix : NULL;
}
