/* One matrix's panels: their size, packing them, and reading them back. */
#include "backend/cpu/matrix.h"

#include "base/memory.h"
#include "checkpoint/small_floats.h"

enum { WORD_BYTES = 4 };
enum { FLOAT_ROWS = 4 }; /* that are packed together. Divides a panel */

static bool is_small_floats(weight_format format) {
    return format_table[format.id].codes == CODES_E2M1 ||
           format_table[format.id].codes == CODES_E4M3;
}

/* The columns whose scales lie together, in a header before their blocks. */
static size_t header_columns(weight_format format) {
    return (size_t)format.group *
           (format_table[format.id].scales == SCALES_FLOAT ? 1 : SCALES_A_WORD);
}

static size_t header_bytes(const cpu_matrix *matrix) {
    weight_format format = matrix->format;
    return (size_t)matrix->panel_rows *
           (is_small_floats(format) ? WORD_BYTES : 2 * float_bytes(format.type));
}

static size_t factor_bytes(const cpu_matrix *matrix) {
    return matrix->format.id == FORMAT_NVFP4_SCALED ? (size_t)matrix->panel_rows * WORD_BYTES : 0;
}

static size_t block_bytes(const cpu_matrix *matrix) {
    return (size_t)format_bits(matrix->format) * (size_t)matrix->panel_rows * WORD_BYTES;
}

static size_t panel_bytes(const cpu_matrix *matrix) {
    weight_format format = matrix->format;
    size_t columns = (size_t)matrix->source->columns;
    if (format_is_shorts(format))
        return matrix->input_bytes * (size_t)matrix->panel_rows;
    if (!format_is_quantized(format))
        return ROUND_UP(columns, BLOCK_COLUMNS) * (size_t)matrix->panel_rows *
               float_bytes(format.type);
    if (format_has_runs(format)) {
        run_sizes sizes = cpu_run_sizes(format, format_column_step(format));
        size_t steps = columns / (size_t)format_column_step(format);
        return ROUND_UP(steps * (sizes.header + sizes.body) * (size_t)matrix->panel_rows, 64);
    }
    return factor_bytes(matrix) + DIV_UP(columns, header_columns(format)) * header_bytes(matrix) +
           DIV_UP(columns, BLOCK_COLUMNS) * block_bytes(matrix);
}

cpu_matrix cpu_matrix_plan(const weight *source, weight_format format, int32_t members,
                           const cpu_kernels *kernels) {
    cpu_matrix matrix = {source,
                         format,
                         source->rows / members,
                         kernels->panel_rows,
                         kernels,
                         kernels->form_of(format)};
    matrix.input_bytes = input_bytes(matrix.form, source->columns);
    matrix.member_panels = DIV_UP(matrix.member_rows, matrix.panel_rows);
    matrix.panel_count = members * matrix.member_panels;
    matrix.panel_bytes = panel_bytes(&matrix);
    matrix.member_bytes = matrix.panel_bytes * (size_t)matrix.member_panels;
    return matrix;
}

cpu_spans cpu_matrix_spans(const cpu_matrix *matrix) {
    weight_format format = matrix->format;
    if (!format_is_quantized(format))
        return (cpu_spans){0};
    if (format_has_runs(format)) {
        size_t last = (size_t)(matrix->source->columns - 1) % SUPER_COLUMNS + 1;
        run_sizes whole = cpu_run_sizes(format, SUPER_COLUMNS);
        return (cpu_spans){0, SUPER_COLUMNS, (int32_t)whole.header,
                           (int32_t)cpu_run_sizes(format, last).header, (int32_t)whole.body};
    }
    int32_t columns = (int32_t)header_columns(format);
    int32_t header = (int32_t)header_bytes(matrix) / matrix->panel_rows;
    return (cpu_spans){(int32_t)factor_bytes(matrix) / matrix->panel_rows, columns, header, header,
                       columns / 8 * format_bits(format)};
}

/* ---- Packing --------------------------------------------------------------------------------- */

#define SPECIALIZED static inline __attribute__((always_inline))

/* Writes a block's codes as `bits` words, `stride` bytes apart. */
SPECIALIZED void pack_block(const uint8_t *codes, const int bits, uint8_t *target, size_t stride) {
    uint32_t word = 0;
#pragma GCC unroll 8
    for (int unit = 0; unit < BLOCK_UNITS; unit++, codes += WORD_BYTES) {
        const int shift = unit * bits % 8, low = MIN(bits, 8 - shift);
        uint32_t four;
        memcpy(&four, codes, sizeof four);
        uint32_t fitting = four & ((1u << low) - 1) * 0x01010101u;
        word |= fitting << shift;
        if (shift + bits >= 8) {
            memcpy(target, &word, sizeof word);
            target += stride;
            word = (four ^ fitting) >> low;
        }
    }
}

SPECIALIZED void copy_float(uint8_t *target, size_t to, const uint8_t *source, size_t from,
                            float_type type) {
    if (type == FLOAT_F32)
        memcpy(target + to * 4, source + from * 4, 4);
    else
        memcpy(target + to * 2, source + from * 2, 2);
}

/* Codes of 4 bits need not be spread out: each word's second half goes in between its first. */
SPECIALIZED void pack_nibbles(const uint8_t *stream, const size_t words, uint8_t *target,
                              size_t stride) {
    uint32_t block __attribute__((vector_size(BLOCK_COLUMNS / 2))) = {0};
    memcpy(&block, stream, words * WORD_BYTES);
    __typeof__(block) swapped = (block ^ block >> 8) & 0x0000FF00;
    block ^= swapped | swapped << 8;
    swapped = (block ^ block >> 4) & 0x00F000F0;
    block ^= swapped | swapped << 4;
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; i++)
        memcpy(target + i * stride, &(uint32_t){block[i]}, WORD_BYTES);
}

/* `codes` is the row's stream at 4 and 8 bits, and otherwise has a byte for each. Returns the next.
 */
SPECIALIZED const uint8_t *pack_blocks(const uint8_t *codes, size_t columns, const int bits,
                                       uint8_t *target, size_t stride) {
    for (; columns; columns -= BLOCK_COLUMNS, target += bits * stride) {
        if (bits == 4)
            pack_nibbles(codes, 4, target, stride);
        else
            pack_block(codes, bits, target, stride);
        codes += bits == 4 ? BLOCK_COLUMNS / 2 : BLOCK_COLUMNS;
    }
    return codes;
}

SPECIALIZED void pack_affine(const cpu_matrix *matrix, weight_row row, const uint8_t *codes,
                             uint8_t *panel, size_t lane, const int bits) {
    const weight_format format = matrix->format;
    const size_t rows = (size_t)matrix->panel_rows, stride = rows * WORD_BYTES;
    const size_t groups = (size_t)(matrix->source->columns / format.group);
    const size_t header = header_bytes(matrix);
    for (size_t group = 0; group < groups; group++) {
        copy_float(panel, lane, row.scales, group, format.type);
        copy_float(panel, rows + lane, row.biases, group, format.type);
        panel += header;
        codes = pack_blocks(codes, (size_t)format.group, bits, panel + lane * WORD_BYTES, stride);
        panel += (size_t)format.group / BLOCK_COLUMNS * bits * stride;
    }
}

SPECIALIZED void pack_runs(const cpu_matrix *matrix, weight_row row, const uint8_t *codes,
                           uint8_t *panel, size_t lane, const int bits) {
    const size_t rows = (size_t)matrix->panel_rows;
    const size_t scale_bytes = format_row_sizes(matrix->format, SUPER_COLUMNS).scales;
    run_sizes sizes = cpu_run_sizes(matrix->format, SUPER_COLUMNS);
    for (size_t left = (size_t)matrix->source->columns, columns; left; left -= columns) {
        columns = MIN(left, SUPER_COLUMNS);
        if (columns < SUPER_COLUMNS)
            sizes = cpu_run_sizes(matrix->format, columns);
        cpu_run_pack_header(matrix->format, sizes, row.scales, panel, lane, rows);
        panel += sizes.header * rows;
        codes = pack_blocks(codes, columns, bits, panel + lane * WORD_BYTES, rows * WORD_BYTES);
        panel += sizes.body * rows;
        row.scales += scale_bytes;
    }
}

static void pack_book(const cpu_matrix *matrix, const uint8_t *block, uint8_t *panel, size_t lane) {
    const size_t rows = (size_t)matrix->panel_rows;
    const run_sizes sizes = cpu_run_sizes(matrix->format, SUPER_COLUMNS);
    for (int32_t left = matrix->source->columns; left; left -= SUPER_COLUMNS) {
        cpu_run_pack_book(matrix->format, block, panel, lane, rows);
        block += format_table[matrix->format.id].block_bytes;
        panel += (sizes.header + sizes.body) * rows;
    }
}

static void pack_small_floats(const cpu_matrix *matrix, weight_row row, uint8_t *panel,
                              size_t lane) {
    const weight_format format = matrix->format;
    const size_t rows = (size_t)matrix->panel_rows, stride = rows * WORD_BYTES;
    const size_t columns = (size_t)matrix->source->columns, run = header_columns(format);
    const size_t bits = (size_t)format_bits(format);
    if (factor_bytes(matrix)) {
        memcpy(panel + lane * WORD_BYTES, row.scales, sizeof(float));
        row.scales += sizeof(float);
        panel += stride;
    }
    for (size_t first = 0, header = 0; first < columns; first += run, header++) {
        size_t count = MIN(run, columns - first);
        uint32_t scales = 0;
        if (format.id == FORMAT_FP8)
            scales = float_to_bits(float_load(format.type, row.scales, header));
        else if (count == run)
            memcpy(&scales, row.scales + header * SCALES_A_WORD, sizeof scales);
        else
            memcpy(&scales, row.scales + header * SCALES_A_WORD, count / (size_t)format.group);
        memcpy(panel + lane * WORD_BYTES, &scales, sizeof scales);
        panel += stride;
        for (size_t done = 0; done < count; done += BLOCK_COLUMNS) {
            const uint8_t *codes = row.values + (first + done) / 8 * bits;
            if (bits == 8)
                for (size_t pair = 0; pair < BLOCK_COLUMNS / 2; pair++)
                    memcpy(panel + 2 * (pair * rows + lane), codes + 2 * pair, 2);
            else if (count - done < BLOCK_COLUMNS)
                pack_nibbles(codes, 2, panel + lane * WORD_BYTES, stride);
            else
                pack_nibbles(codes, 4, panel + lane * WORD_BYTES, stride);
            panel += bits * stride;
        }
    }
}

typedef uint64_t halves __attribute__((vector_size(16))); /* twice four 16-bit floats */

/* Exchanges the fields of `b` that are in `mask` with those of `a` that lie `shift` bits higher. */
SPECIALIZED void swap_fields(halves *a, halves *b, int shift, uint64_t mask) {
    halves changes = (*a >> shift ^ *b) & mask;
    *a ^= changes << shift;
    *b ^= changes;
}

/* Transposes eight columns of four rows of 16-bit floats. */
SPECIALIZED void pack_halves(const uint8_t *const *sources, size_t column, uint8_t *target,
                             size_t stride) {
    halves lines[FLOAT_ROWS];
#pragma GCC unroll 4
    for (size_t i = 0; i < FLOAT_ROWS; i++)
        memcpy(&lines[i], sources[i] + 2 * column, sizeof *lines);
    swap_fields(&lines[0], &lines[1], 16, 0x0000FFFF0000FFFFu);
    swap_fields(&lines[2], &lines[3], 16, 0x0000FFFF0000FFFFu);
    swap_fields(&lines[0], &lines[2], 32, 0xFFFFFFFFu);
    swap_fields(&lines[1], &lines[3], 32, 0xFFFFFFFFu);
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; i++)
        memcpy(target + (column + i) * stride, &(uint64_t){lines[i % 4][i / 4]}, sizeof(uint64_t));
}

static size_t row_scratch_bytes(const cpu_matrix *matrix) {
    return ROUND_UP(weight_scratch_bytes(matrix->source), 16);
}

/* Up to FLOAT_ROWS rows. `target` is the first one's place in its panel. */
static void pack_floats(const cpu_matrix *matrix, int32_t first, int32_t count, uint8_t *scratch,
                        uint8_t *target) {
    const float_type type = matrix->format.type;
    const size_t rows = (size_t)matrix->panel_rows, columns = (size_t)matrix->source->columns;
    const uint8_t *sources[FLOAT_ROWS];
    for (int32_t i = 0; i < count; i++, scratch += row_scratch_bytes(matrix))
        sources[i] = weight_read_row(matrix->source, first + i, scratch).values;
    size_t done = 0;
    for (; type != FLOAT_F32 && count == FLOAT_ROWS && done + 8 <= columns; done += 8)
        pack_halves(sources, done, target, 2 * rows);
    for (int32_t i = 0; i < count; i++)
        for (size_t column = done; column < columns; column++)
            copy_float(target, column * rows + (size_t)i, sources[i], column, type);
}

/* A row is rounded as an input is, and its words are then dealt out. */
static void pack_shorts(const cpu_matrix *matrix, int32_t index, uint8_t *scratch,
                        uint8_t *target) {
    float *values = (float *)scratch;
    uint8_t *rounded = (uint8_t *)(values + matrix->source->columns);
    weight_read_floats(matrix->source, index, rounded, values);
    matrix->kernels->pack_input(values, matrix->source->columns, matrix->form, rounded, 0, 1);
    for (size_t at = 0; at < matrix->input_bytes; at += WORD_BYTES)
        memcpy(target + at * (size_t)matrix->panel_rows, rounded + at, WORD_BYTES);
}

size_t cpu_matrix_scratch_bytes(const cpu_matrix *matrix) {
    size_t each = row_scratch_bytes(matrix);
    if (format_is_shorts(matrix->format))
        return ROUND_UP(
            (size_t)matrix->source->columns * sizeof(float) + MAX(each, matrix->input_bytes), 128);
    return ROUND_UP(format_is_quantized(matrix->format) ? each + (size_t)matrix->source->columns
                                                        : FLOAT_ROWS * each,
                    128);
}

static void pack_codes(const cpu_matrix *matrix, int32_t index, uint8_t *scratch, uint8_t *panel,
                       size_t lane) {
    const weight_format format = matrix->format;
    weight_row row = weight_read_row(matrix->source, index, scratch);
    if (format_table[format.id].codes == CODES_BOOK) {
        pack_book(matrix, row.values, panel, lane);
        return;
    }
    if (is_small_floats(format)) {
        pack_small_floats(matrix, row, panel, lane);
        return;
    }
    const uint8_t *codes = row.values;
    if (format_bits(format) % 4) {
        uint8_t *spread = scratch + row_scratch_bytes(matrix);
        format_unpack_codes(row.values, format_bits(format), matrix->source->columns, spread);
        codes = spread;
    }
    switch (format_bits(format)) {
#define PACK_WIDTH(bits)                                        \
    case bits:                                                  \
        if (format_has_runs(format))                            \
            pack_runs(matrix, row, codes, panel, lane, bits);   \
        else                                                    \
            pack_affine(matrix, row, codes, panel, lane, bits); \
        break
        PACK_WIDTH(2);
        PACK_WIDTH(3);
        PACK_WIDTH(4);
        PACK_WIDTH(5);
        PACK_WIDTH(6);
    default:
        PACK_WIDTH(8);
    }
}

int32_t cpu_matrix_rows_before(const cpu_matrix *matrix, int32_t panel) {
    return panel / matrix->member_panels * matrix->member_rows +
           panel % matrix->member_panels * matrix->panel_rows;
}

void cpu_matrix_pack_panel(const cpu_matrix *matrix, int32_t panel, uint8_t *scratch,
                           uint8_t *target) {
    int32_t first = cpu_matrix_rows_before(matrix, panel),
            count = cpu_matrix_rows_before(matrix, panel + 1) - first;
    if (count < matrix->panel_rows || matrix->source->columns % BLOCK_COLUMNS)
        memset(target, 0, matrix->panel_bytes);
    if (format_is_shorts(matrix->format))
        for (int32_t lane = 0; lane < count; lane++)
            pack_shorts(matrix, first + lane, scratch, target + (size_t)lane * WORD_BYTES);
    else if (format_is_quantized(matrix->format))
        for (int32_t lane = 0; lane < count; lane++)
            pack_codes(matrix, first + lane, scratch, target, (size_t)lane);
    else
        for (int32_t lane = 0; lane < count; lane += FLOAT_ROWS)
            pack_floats(matrix, first + lane, MIN(count - lane, FLOAT_ROWS), scratch,
                        target + (size_t)lane * float_bytes(matrix->format.type));
}

/* ---- Reading back ---------------------------------------------------------------------------- */

static unsigned block_code(const uint8_t *words, size_t stride, int32_t bits, int32_t column) {
    int32_t bit = column / 4 * bits;
    const uint8_t *byte = words + (size_t)(bit / 8) * stride + column % 4;
    unsigned pair = *byte | (bit % 8 + bits > 8 ? (unsigned)byte[stride] << 8 : 0);
    return pair >> bit % 8 & ((1u << bits) - 1);
}

static void read_small_floats(const cpu_matrix *matrix, const uint8_t *panel, size_t lane,
                              float *values) {
    const weight_format format = matrix->format;
    const size_t rows = (size_t)matrix->panel_rows, stride = rows * WORD_BYTES;
    const size_t run = header_columns(format);
    const size_t run_bytes = header_bytes(matrix) + run / BLOCK_COLUMNS * block_bytes(matrix);
    const format_traits *traits = &format_table[format.id];
    const float factor = factor_bytes(matrix) ? float_load(FLOAT_F32, panel, lane) : 1;
    panel += factor_bytes(matrix);
    for (size_t column = 0; column < (size_t)matrix->source->columns; column++) {
        size_t at = column % run;
        const uint8_t *header = panel + column / run * run_bytes, *blocks = header + stride;
        uint8_t scale = header[lane * WORD_BYTES + at / (size_t)format.group];
        float value = traits->codes == CODES_E4M3
                          ? float_from_e4m3(blocks[2 * (at / 2 * rows + lane) + at % 2])
                          : float_from_e2m1((uint8_t)block_code(blocks + lane * WORD_BYTES, stride,
                                                                4, (int32_t)at));
        values[column] =
            value * (traits->scales == SCALES_FLOAT  ? float_load(FLOAT_F32, header, lane)
                     : traits->scales == SCALES_E8M0 ? float_from_e8m0(scale)
                                                     : float_from_e4m3(scale) * factor);
    }
}

void cpu_matrix_read_row(const cpu_matrix *matrix, int32_t row, float *values) {
    const weight_format format = matrix->format;
    const size_t rows = (size_t)matrix->panel_rows, stride = rows * WORD_BYTES;
    const size_t lane = (size_t)row % rows, columns = (size_t)matrix->source->columns;
    const uint8_t *panel = matrix->panels + (size_t)row / rows * matrix->panel_bytes;
    if (format_is_shorts(format)) {
        for (size_t column = 0; column < columns; column++) {
            const uint8_t *span = panel + column / SHORT_SPAN * (1 + SHORT_SPAN / 2) * stride;
            const int16_t *pairs = (const int16_t *)(span + (1 + column % SHORT_SPAN / 2) * stride);
            values[column] = ((const float *)span)[lane] * (float)pairs[2 * lane + column % 2];
        }
        return;
    }
    if (!format_is_quantized(format)) {
        for (size_t column = 0; column < columns; column++)
            values[column] = float_load(format.type, panel, column * rows + lane);
        return;
    }
    if (format_has_runs(format)) {
        matrix->kernels->read_runs(format, panel, matrix->source->columns, (int32_t)lane, values);
        return;
    }
    if (is_small_floats(format)) {
        read_small_floats(matrix, panel, lane, values);
        return;
    }
    const int32_t bits = format_bits(format);
    for (const float *end = values + columns; values < end;) {
        float scale = float_load(format.type, panel, lane);
        float bias = float_load(format.type, panel, rows + lane);
        panel += header_bytes(matrix);
        for (int32_t done = 0; done < format.group; done += BLOCK_COLUMNS) {
            const uint8_t *words = panel + lane * WORD_BYTES;
            for (int32_t column = 0; column < BLOCK_COLUMNS; column++)
                *values++ = scale * (float)block_code(words, stride, bits, column) + bias;
            panel += block_bytes(matrix);
        }
    }
}
