/* Convolutions as matrices. */
#include "checkpoint/views.h"

#include "base/memory.h"
#include "checkpoint/names.h"

/* Its rows come from ones that are [channel][frame][pixel], or else [frame][pixel][channel]. They
 * have the second order, and as many frames or one. */
typedef struct reordering {
    const weight *from;
    size_t channels, frames, pixels;
    bool is_planar;
} reordering;

static size_t floats_bytes(const weight *from) {
    return ROUND_UP((size_t)from->columns * sizeof(float), 16);
}

static size_t scratch_bytes(const weight *matrix) {
    const weight *from = ((const reordering *)matrix->packed)->from;
    return floats_bytes(from) + weight_scratch_bytes(from);
}

static void read_row(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    const reordering *how = matrix->packed;
    float *values = scratch;
    weight_read_floats(how->from, row, (uint8_t *)scratch + floats_bytes(how->from), values);
    size_t places = how->frames * how->pixels, kept = (size_t)matrix->columns / how->channels;
    for (size_t place = 0; place < kept; place++)
        for (size_t channel = 0; channel < how->channels; channel++) {
            float sum = 0;
            for (size_t at = place; at < places; at += kept)
                sum +=
                    values[how->is_planar ? channel * places + at : at * how->channels + channel];
            float_store(matrix->format.type, draft.values, place * how->channels + channel, sum);
        }
}

static void forget_rows(const weight *matrix, int32_t first, int32_t count) {
    weight_forget_rows(((const reordering *)matrix->packed)->from, first, count);
}

static const weight *reorder(checkpoint *source, reordering how, bool sums) {
    static const weight_packing packing = {scratch_bytes, read_row, forget_rows};
    if (how.from && how.from->input_order)
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "the columns of %s are stored out of order, which ingle cannot run in that place",
                  how.from->name);
    reordering *kept = checkpoint_allocate(source, 1, sizeof *kept);
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (!kept || !matrix || !how.from)
        return NULL;
    *kept = how;
    weight_format from = how.from->format;
    int32_t columns = how.from->columns / (sums ? (int32_t)how.frames : 1);
    bool is_exact = !format_is_quantized(from) && columns == how.from->columns;
    *matrix = (weight){
        how.from->name,  how.from->rows,      columns,       {is_exact ? from.type : FLOAT_F32},
        WEIGHT_REPACKED, .packing = &packing, .packed = kept};
    return matrix;
}

/* With one row for each output. */
static const weight *bind_whole(checkpoint *source, const char *module, tensor_shape shape) {
    const weight *stored = checkpoint_stored(source, module, shape);
    if (stored && (stored->source != WEIGHT_STORED || format_is_quantized(stored->format)))
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "%s is a quantized convolution, which is not supported", stored->name);
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (!matrix || !stored)
        return NULL;
    *matrix = *stored;
    matrix->rows = shape.sizes[0];
    matrix->columns = (int32_t)(shape_count(shape) / (size_t)matrix->rows);
    return matrix;
}

const weight *view_convolution(checkpoint *source, const char *module, kernel_shape shape) {
    int32_t outputs = shape.outputs, channels = shape.channels, side = shape.side;
    tensor_shape in_torch = shape.frames ? SHAPE(outputs, channels, shape.frames, side, side)
                                         : SHAPE(outputs, channels, side, side);
    tensor_shape in_mlx = shape.frames ? SHAPE(outputs, shape.frames, side, side, channels)
                                       : SHAPE(outputs, side, side, channels);
    reordering how = {NULL, (size_t)channels, (size_t)MAX(shape.frames, 1),
                      (size_t)side * (size_t)side, .is_planar = true};
    const tensor *found = names_find(source, module, ".weight");
    if (!found || found->rank <= 2) {
        int32_t columns = (int32_t)(how.channels * how.frames * how.pixels);
        how.from = checkpoint_matrix(source, module, SHAPE(outputs, columns));
        return reorder(source, how, true);
    }
    how.is_planar = !checkpoint_has_shape(source, found->name, in_mlx) ||
                    checkpoint_has_shape(source, found->name, in_torch);
    how.from = bind_whole(source, module, how.is_planar ? in_torch : in_mlx);
    checkpoint_use(source, reorder(source, how, false), module, in_mlx);
    return reorder(source, how, true);
}
