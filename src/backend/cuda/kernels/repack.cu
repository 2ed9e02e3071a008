/* Reads rows as a checkpoint has them: to turn them into tiles, or to look tokens up. */
#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/repack.cuh"

#include <cuda_bf16.h>

/* A value is the row's factor times (its scale * its level + its bias). */
struct source_row {
    cuda_format format;
    const uint8_t *scales, *biases, *values;
    float factor = 1;

    DEVICE source_row(cuda_format stored, int columns, const uint8_t *row) : format(stored) {
        const int groups = format.bits ? columns / format.group : 0;
        scales = row + sizeof(float);
        if (format.scales == SCALES_E4M3_TIMES)
            factor = *(const float *)scales, scales += sizeof(float);
        biases = scales + (format.scales == SCALES_STEPPED ? columns / SUPER_COLUMNS * super_bytes()
                           : format.scales == SCALES_FLOAT ? groups * item_bytes()
                                                           : groups);
        values = biases + (format.offset == OFFSET_BIAS ? groups * item_bytes() : 0);
        if (format.codes == CODES_BOOK)
            factor = format.book_factor;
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

    DEVICE const codebook_fields &fields(int column) const {
        return ((const codebook_fields *)values)[column / SUPER_COLUMNS];
    }

    DEVICE int super_bytes() const {
        return SUPER_UNIT_BYTES + (format.group == 16 || format.offset == OFFSET_MINIMUM ? 16 : 8);
    }

    /* Kind 0 is the scale's, and kind 1 the minimum's. */
    DEVICE float unit(int column, int kind) const {
        if (format.codes == CODES_BOOK)
            return __ushort_as_half(fields(column).half);
        return ((const half *)(scales + column / SUPER_COLUMNS * super_bytes()))[kind];
    }

    DEVICE int count(int column, int kind) const {
        if (format.codes == CODES_BOOK)
            return 2 * fields(column).steps[column % SUPER_COLUMNS / 16] + 1;
        if (format.scales != SCALES_STEPPED)
            return scales[column / format.group];
        const uint8_t *own = scales + column / SUPER_COLUMNS * super_bytes() + SUPER_UNIT_BYTES +
                             column % SUPER_COLUMNS / format.group;
        return format.offset != OFFSET_MINIMUM ? (int8_t)*own
               : format.group == 16            ? *own >> 4 * kind & 15
                                               : own[8 * kind];
    }

    DEVICE float scale(int column) const {
        const int group = column / format.group;
        if (format.scales == SCALES_STEPPED || format.codes == CODES_BOOK)
            return unit(column, 0) * count(column, 0);
        return format.scales == SCALES_FLOAT  ? item(scales, group)
               : format.scales == SCALES_E8M0 ? ldexpf(1, scales[group] - 127)
                                              : small_float(scales[group], 8);
    }

    DEVICE float bias(int column) const {
        return format.offset == OFFSET_BIAS      ? item(biases, column / format.group)
               : format.offset == OFFSET_MINIMUM ? -unit(column, 1) * count(column, 1)
                                                 : 0;
    }

    /* Not for codebooks. */
    DEVICE float value(int column) const {
        if (!format.bits)
            return item(values, column);
        const int own = code(column), center = (format.offset == OFFSET_CENTER)
                                               << (format.bits - 1);
        const float level = format.codes == CODES_WHOLE ? own - center
                            : format.codes == CODES_IQ4 ? iq4_level(own)
                                                        : small_float(own, format.bits);
        return scale(column) * factor * level + bias(column);
    }
};

/* A warp takes each row. */
KERNEL(ROW_THREADS) repack(const __grid_constant__ cuda_repack job) {
    const int index = blockIdx.x * (blockDim.x / 32) + warp_id(), lane = lane_id();
    if (index >= job.count)
        return;
    const cuda_section &section = job.target.sections[job.section];
    const tile_format format = section.format;
    const uint8_t *start = job.rows + (size_t)index * job.row_bytes;
    const source_row source(job.format, job.columns, start);
    const int own = job.first_row + index;
    const row_writer<source_row> writer = {
        job, section, source,
        own / job.member_rows * row_blocks(section.rows) * BLOCK_TILES * TILE_ROWS +
            job.target_row + own % job.member_rows * job.row_step};
    const float factor = writer.magnification();
    if (lane == 0)
        ((float2 *)section.factors)[writer.row] = {
            (format.scaling == SCALING_NONE ? 1 : source.factor) / factor, *(const float *)start};

    for (int column = 8 * lane; has_book(format) && column < job.columns; column += 8 * 32)
        writer.write_octet(column);
    for (int at = lane; !has_book(format) && at < 4 * job.target.depth; at += 32)
        for (int high = 0; high <= (format.bits > low_plane(format.bits)); high++)
            writer.write_plane(at / 4 * TILE_COLUMNS + at % 4 * 2, high, factor);
    const int step = header_columns(format) / section.headers;
    for (int column = lane * step; format.scaling != SCALING_NONE && column < job.columns;
         column += 32 * step)
        if (count_kinds(format))
            writer.write_counts(column, factor);
        else
            writer.write_scale(column, factor);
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
