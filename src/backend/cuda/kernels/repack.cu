/* Reads rows as a checkpoint has them: to turn them into tiles, or to look tokens up. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/repack_arguments.h"
#include "backend/cuda/kernels/tiles.cuh"

#include <cuda_bf16.h>

struct source_row {
    cuda_format format;
    const uint8_t *scales, *biases, *values;

    DEVICE source_row(cuda_format stored, int columns, const uint8_t *row) : format(stored) {
        const int groups = format.bits ? columns / format.group : 0;
        scales = row + sizeof(float);
        biases = scales + groups * (format.mode ? 1 : item_bytes());
        values = biases + groups * (format.mode ? 0 : item_bytes());
    }

    DEVICE int item_bytes() const {
        return format.type == FLOAT_F32 ? 4 : 2;
    }

    DEVICE float item(const uint8_t *array, int index) const {
        return format.type == FLOAT_F32   ? ((const float *)array)[index]
               : format.type == FLOAT_F16 ? (float)((const half *)array)[index]
                                          : (float)((const nv_bfloat16 *)array)[index];
    }

    DEVICE uint32_t code(int column) const {
        const int bit = column * format.bits;
        uint32_t bytes = values[bit / 8];
        if (bit % 8 + format.bits > 8)
            bytes |= values[bit / 8 + 1] << 8;
        return bytes >> bit % 8 & ((1 << format.bits) - 1);
    }

    static DEVICE float small_float(uint32_t code, int bits) {
        return __low2float(widen_floats(code, bits, 0)) * (bits == 4 ? 0x1p14f : 0x1p8f);
    }

    DEVICE float scale(int group) const {
        return format.mode == MODE_AFFINE  ? item(scales, group)
               : format.mode == MODE_NVFP4 ? small_float(scales[group], 8)
                                           : ldexpf(1, scales[group] - 127);
    }

    DEVICE float bias(int group) const {
        return format.mode ? 0 : item(biases, group);
    }

    DEVICE float value(int column) const {
        if (!format.bits)
            return item(values, column);
        const float number = format.mode ? small_float(code(column), format.bits) : code(column);
        return scale(column / format.group) * number + bias(column / format.group);
    }

    /* The power of two that brings the largest number to be stored to [2^14, 2^15). `unit` is what
     * a code of one is worth, or 0 if the row is stored as floats. */
    DEVICE int exponent(int columns, float unit) const {
        float peak = 0;
        const int step = unit ? format.group : 1;
        for (int at = lane_id(); at * step < columns; at += 32)
            peak = fmaxf(peak,
                         unit ? fmaxf(fabsf(scale(at)) / unit, fabsf(bias(at))) : fabsf(value(at)));
        const int found = (__float_as_int(reduce_lanes(peak, highest_of())) >> 23) - 127;
        return max(min(14 - found, 100), -100);
    }
};

/* Writes the 16 weights of a row that one lane of a tile owns, from `first` on, into one plane. */
DEVICE void write_plane(const cuda_matrix &matrix, int row, int first, const uint32_t *codes,
                        int below, int width) {
    uint32_t bits = 0;
    UNROLLED
    for (int i = 0; i < 16; i++) {
        const weight_place place(matrix, row, first + i / 2 * 8 + i % 2);
        bits |= (codes[i] >> below & ((1 << width) - 1)) << place.shift(width);
        if (i % 2 && (place.pair + 2) * width / 16 != place.pair * width / 16) {
            atomicOr(place.word(below, width), bits); /* the next row shares the word */
            bits = 0;
        }
    }
}

/* A warp takes each row. The tiles must start as zeros. */
KERNEL(ROW_THREADS) repack(const __grid_constant__ cuda_repack job) {
    const int index = blockIdx.x * (blockDim.x / 32) + warp_id();
    if (index >= job.count)
        return;
    const cuda_matrix &matrix = job.target;
    const uint8_t *start = job.rows + (size_t)index * job.row_bytes;
    const source_row source(job.format, job.columns, start);
    const int own = job.first_row + index;
    const int row = own / job.member_rows * member_rows(matrix) + job.target_row +
                    own % job.member_rows * job.row_step;
    const float unit = matrix.headers ? code_unit(matrix, row) : 0;
    const int exponent = source.exponent(job.columns, unit);
    const float factor = ldexpf(1, exponent);
    if (lane_id() == 0)
        ((float2 *)matrix.factors)[row] = {ldexpf(1, -exponent), *(const float *)start};

    const int low = low_plane(matrix.bits);
    for (int at = lane_id(); at < 4 * matrix.depth; at += 32) {
        const int first = at / 4 * TILE_COLUMNS + at % 4 * 2;
        uint32_t codes[16];
        UNROLLED
        for (int i = 0; i < 16; i++) {
            const int column = first + i / 2 * 8 + i % 2;
            codes[i] = column >= job.columns ? 0
                       : matrix.bits == 16   ? __half_as_ushort(source.value(column) * factor)
                                             : source.code(column);
        }
        write_plane(matrix, row, first, codes, 0, low);
        if (matrix.bits > low)
            write_plane(matrix, row, first, codes, low, matrix.bits - low);
    }
    const bool floats = matrix.format > FLOAT_CODES;
    const int step = matrix.headers ? TILE_COLUMNS / matrix.headers / (1 + floats) : 0;
    for (int column = lane_id() * step; step && column < job.columns; column += 32 * step) {
        const weight_place place(matrix, row, column);
        const float bias = source.bias(column / job.format.group) * factor;
        place.scale[0] = source.scale(column / job.format.group) * factor / unit;
        if (!floats)
            place.scale[2] = bias;
        if (!floats && matrix.table_biases)
            *place.table_bias = bias;
    }
}

/* A block for each row, and the grid's second dimension shares out the columns. */
KERNEL(ROW_THREADS) look_up(const __grid_constant__ cuda_lookup job) {
    start_in_turn();
    const cuda_list rows = job.step->lookups;
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    if (blockIdx.x >= rows.count || column >= job.output.width)
        return;
    const source_row source(job.format, job.output.width,
                            step_array<uint8_t>(job.step, rows.offset) +
                                blockIdx.x * job.row_bytes);
    float_row(job.output, blockIdx.x)[column] = source.value(column) * job.scale;
}
