/* Repacking a packed module's rows. */
#include "checkpoint/packed.h"

#include "base/memory.h"
#include "checkpoint/quantization.h"
#include "checkpoint/quantizer.h"
#include "checkpoint/rows.h"
#include "checkpoint/small_floats.h"
#include "checkpoint/tiles.h"
#include "checkpoint/views.h"

static format_id choose_id(packed_traits traits) {
    format_id id = FORMAT_FLOATS;
    if (traits.codes == CODES_E4M3)
        return traits.scales == SCALES_E8M0 && traits.group < format_table[FORMAT_FP8].group
                   ? FORMAT_MXFP8
                   : FORMAT_FP8;
    if (traits.codes == CODES_E2M1)
        return traits.scales == SCALES_E8M0   ? FORMAT_MXFP4
               : traits.scales == SCALES_E4M3 ? FORMAT_NVFP4_SCALED
                                              : FORMAT_FLOATS;
    if (!traits.has_zeros && traits.bits % 4 == 0)
        return traits.bits == 4 ? FORMAT_SYMMETRIC4 : FORMAT_SYMMETRIC8;
    quantization_find_width(traits.bits, &id, NULL);
    return id;
}

weight_format packed_format(packed_traits traits, int32_t columns) {
    format_id id = choose_id(traits);
    const format_traits *row = &format_table[id];
    /* A zero point times a scale needs more digits than the scale has. */
    bool keeps_type = traits.scales == SCALES_FLOAT && row->offset != OFFSET_BIAS;
    float_type type = keeps_type ? traits.type : FLOAT_F32;
    for (int32_t group = row->max_group; group >= row->block; group /= 2)
        if (columns % group == 0 && (traits.group >= columns || traits.group % group == 0))
            return (weight_format){type, id, group};
    return (weight_format){FLOAT_F32};
}

/* ---- A row's lines --------------------------------------------------------------------------- */

/* They lie one after the other, and codes are unpacked a block at a time. */
static size_t line_offset(const packed_module *module, int plane_count) {
    size_t offset = 0;
    for (int i = 0; i < plane_count; i++)
        offset += plane_line_bytes(&module->planes[i]) + (i == PACKED_CODES ? BLOCK : 0);
    return offset;
}

static void read_lines(const packed_module *module, int32_t row, int32_t count, uint8_t *lines) {
    size_t stride = line_offset(module, PACKED_PLANES);
    for (int i = 0; i < PACKED_PLANES; i++)
        plane_read(&module->planes[i], row / module->rows, row % module->rows, count,
                   lines + line_offset(module, i), stride);
}

static void fill_tile(const weight *matrix, int32_t first_row,
                      __attribute__((unused)) void *scratch, uint8_t *tile) {
    const packed_module *module = matrix->packed;
    read_lines(module, first_row, MIN(TILE_ROWS, module->rows - first_row % module->rows), tile);
}

typedef struct row_lines {
    const packed_module *module;
    const uint8_t *codes, *scales, *zeros;
    float global;
} row_lines;

static float scale_of(const row_lines *row, size_t group) {
    packed_traits traits = row->module->traits;
    return traits.scales == SCALES_FLOAT  ? float_load(traits.type, row->scales, group)
           : traits.scales == SCALES_E8M0 ? float_from_e8m0(row->scales[group])
                                          : float_from_e4m3(row->scales[group]);
}

static float zero_of(const row_lines *row, size_t group) {
    const packed_module *module = row->module;
    if (!module->traits.has_zeros)
        return module->traits.codes == CODES_WHOLE ? (float)(1 << (module->traits.bits - 1)) : 0;
    int32_t stored = plane_line_bits(&module->planes[PACKED_ZEROS]) == 4
                         ? row->zeros[group / 2] >> group % 2 * 4 & 15
                         : row->zeros[group];
    return (float)((stored + module->zero_step) & module->zero_mask);
}

/* ---- From them to the weight's format -------------------------------------------------------- */

/* `room` holds a byte for each column, and a block more. */
static void write_floats(const row_lines *row, size_t columns, uint8_t *room, uint8_t *values) {
    packed_traits traits = row->module->traits;
    const int32_t *order = row->module->order;
    format_unpack_codes(row->codes, traits.bits, (int32_t)ROUND_UP(columns, 8), room);
    for (size_t at = 0, group = 0; at < columns; group++) {
        float scale = scale_of(row, group), zero = zero_of(row, group);
        for (size_t end = MIN(columns, at + (size_t)traits.group); at < end; at++) {
            size_t column = order ? (size_t)order[at] : at;
            float level = traits.codes == CODES_WHOLE  ? (float)room[column]
                          : traits.codes == CODES_E2M1 ? float_from_e2m1(room[column])
                                                       : float_from_e4m3(room[column]);
            float_store(FLOAT_F32, values, column, (level - zero) * scale * row->global);
        }
    }
}

static void write_ordered_codes(const row_lines *row, size_t columns, uint8_t *room,
                                uint8_t *values) {
    int32_t bits = row->module->traits.bits;
    const int32_t *order = row->module->order;
    format_unpack_codes(row->codes, bits, (int32_t)columns, room);
    for (size_t at = 0; at < columns; at += 8, values += bits) {
        uint64_t word = 0;
        for (size_t i = 8; i-- > 0;)
            word = word << bits | room[order[at + i]];
        memcpy(values, &word, sizeof word);
    }
}

/* A stored scale serves one of the format's groups, or several. */
static void write_scales(const row_lines *row, const weight *matrix, row_draft draft) {
    weight_format format = matrix->format;
    const format_traits *traits = &format_table[format.id];
    size_t count = (size_t)(matrix->columns / format.group);
    size_t run = (size_t)(row->module->traits.group / format.group);
    if (traits->scales == SCALES_E4M3_TIMES) {
        float_store(FLOAT_F32, draft.scales, 0, row->global);
        draft.scales += sizeof(float);
    }
    if (traits->scales != SCALES_FLOAT && run == 1) {
        memcpy(draft.scales, row->scales, count);
        return;
    }
    for (size_t at = 0, group = 0; at < count; group++) {
        float scale = scale_of(row, group), bias = -zero_of(row, group) * scale;
        for (size_t end = MIN(count, at + run); at < end; at++) {
            if (traits->scales == SCALES_FLOAT)
                float_store(format.type, draft.scales, at, scale);
            else
                draft.scales[at] = row->scales[group];
            if (traits->offset == OFFSET_BIAS)
                float_store(format.type, draft.biases, at, bias);
        }
    }
}

static size_t scratch_bytes(const weight *matrix) {
    return line_offset(matrix->packed, PACKED_PLANES) + (size_t)matrix->columns + BLOCK;
}

static void read_row(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    const packed_module *module = matrix->packed;
    size_t columns = (size_t)matrix->columns, bytes = line_offset(module, PACKED_PLANES);
    uint8_t *lines = scratch;
    if (matrix->tiles)
        tiles_read(matrix, (tiling){fill_tile, module->rows, bytes}, row, NULL, lines);
    else
        read_lines(module, row, 1, lines);
    for (size_t at = 0; module->is_signed && at < columns; at += BLOCK)
        for (size_t i = 0; i < BLOCK; i++)
            lines[at + i] ^= 0x80;

    row_lines found = {module, lines, lines + line_offset(module, PACKED_SCALES),
                       lines + line_offset(module, PACKED_ZEROS), 1};
    if (module->planes[PACKED_GLOBAL].data)
        found.global =
            float_load(module->global_type, lines + line_offset(module, PACKED_GLOBAL), 0);
    if (module->divides)
        found.global = 1 / found.global;

    if (!format_is_quantized(matrix->format)) {
        write_floats(&found, columns, lines + bytes, draft.values);
        return;
    }
    if (module->order)
        write_ordered_codes(&found, columns, lines + bytes, draft.values);
    else
        memcpy(draft.values, lines, weight_row_sizes(matrix).values);
    write_scales(&found, matrix, draft);
}

static void forget_rows(const weight *matrix, int32_t first, int32_t count) {
    const packed_module *module = matrix->packed;
    for (int i = 0; i < PACKED_PLANES; i++)
        plane_forget(&module->planes[i], module->rows, first, count);
}

static const weight_packing packing = {scratch_bytes, read_row, forget_rows};

/* A tile would be filled for each row. */
const weight *packed_reorder_rows(checkpoint *source, const weight *matrix, const int32_t *order) {
    weight *copy = checkpoint_allocate(source, 1, sizeof *copy);
    if (!copy)
        return NULL;
    *copy = *matrix;
    const packed_module *module = matrix->packed;
    if (matrix->packing == &packing && module->planes[PACKED_CODES].layout != PLANE_AWQ)
        copy->tiles = NULL;
    return view_pick(source, copy, (row_pattern){copy->rows, copy->rows, 0, order});
}

void packed_attach(checkpoint *source, const packed_module *module, weight *matrix) {
    matrix->format = packed_format(module->traits, matrix->columns);
    matrix->source = WEIGHT_REPACKED;
    matrix->packing = &packing;
    matrix->packed = module;
    matrix->input_order = format_is_quantized(matrix->format) ? module->order : NULL;
    if (module->planes[PACKED_CODES].layout == PLANE_ROWS)
        return;
    if (!tiles_reserve(&source->quantizer->tiles, line_offset(module, PACKED_PLANES)))
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    matrix->tiles = source->quantizer->tiles;
}
