#include "checkpoint/weight.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/ranges.h"
#include "checkpoint/rows.h"
#include "checkpoint/tiles.h"

#include <math.h>

static size_t row_bytes(const weight *matrix) {
    row_sizes sizes = weight_row_sizes(matrix);
    return sizes.values + sizes.scales + sizes.biases;
}

uint64_t weight_bytes(const weight *matrix) {
    return (uint64_t)matrix->rows * row_bytes(matrix);
}

static size_t draft_bytes(const weight *matrix) {
    return ROUND_UP(row_bytes(matrix) + WORD_BYTES, 16);
}

static bool is_copied(const weight *matrix) {
    return RANGES_ARE_COPIED && matrix->mapped;
}

size_t weight_scratch_bytes(const weight *matrix) {
    if (matrix->source == WEIGHT_REPACKED)
        return draft_bytes(matrix) + ROUND_UP(matrix->packing->scratch_bytes(matrix), 16);
    if (is_copied(matrix))
        return ROUND_UP(row_bytes(matrix), 16);
    if (matrix->source == WEIGHT_STORED || matrix->source == WEIGHT_VIEW)
        return matrix->piece_scratch_bytes;
    return draft_bytes(matrix) + (matrix->from ? weight_scratch_bytes(matrix->from) : 0);
}

/* ---- Reading --------------------------------------------------------------------------------- */

static weight_row stored_row(const weight *matrix, size_t row) {
    row_sizes sizes = weight_row_sizes(matrix);
    weight_row found = matrix->data;
    found.values += row * sizes.values;
    if (sizes.scales)
        found.scales += row * sizes.scales;
    if (sizes.biases)
        found.biases += row * sizes.biases;
    return found;
}

static weight_row copied_row(const weight *matrix, uint64_t row, uint8_t *room) {
    row_sizes sizes = weight_row_sizes(matrix);
    weight_row found = {ranges_read(matrix->data.values, row * sizes.values, sizes.values, room)};
    room += sizes.values;
    if (sizes.scales)
        found.scales = ranges_read(matrix->data.scales, row * sizes.scales, sizes.scales, room);
    room += sizes.scales;
    if (sizes.biases)
        found.biases = ranges_read(matrix->data.biases, row * sizes.biases, sizes.biases, room);
    return found;
}

static const weight_piece *find_piece(const weight *matrix, int32_t row) {
    const weight_piece *piece = matrix->pieces;
    for (int32_t count = matrix->piece_count; count > 1; count -= count / 2)
        if (piece[count / 2].first_row <= row)
            piece += count / 2;
    return piece;
}

const weight *weight_follow(const weight *matrix, int32_t *row) {
    const weight_piece *piece = find_piece(matrix, *row);
    *row = pattern_row(piece->pattern, *row - piece->first_row);
    return piece->from;
}

weight weight_rounded(const weight *floats, weight_format format) {
    format.type = floats->format.type;
    return (weight){floats->name, floats->rows,   floats->columns,
                    format,       WEIGHT_ROUNDED, .from = floats};
}

/* Unless the weight says otherwise, values come to about 1 / sqrt(columns), so that a matmul keeps
 * the size of its input. */
static void invent_row(const weight *matrix, int32_t row, row_draft draft) {
    float size = matrix->spread > 0 ? matrix->spread : 1 / sqrtf((float)matrix->columns);
    format_table[matrix->format.id].invent(matrix->format, (size_t)matrix->columns, size,
                                           hash_add(matrix->seed, (uint64_t)row), draft);
}

weight_row weight_read_row(const weight *matrix, int32_t row, void *scratch) {
    if (matrix->source == WEIGHT_STORED)
        return is_copied(matrix) ? copied_row(matrix, (uint64_t)row, scratch)
                                 : stored_row(matrix, (size_t)row);
    if (matrix->source == WEIGHT_VIEW) {
        const weight *from = weight_follow(matrix, &row);
        return weight_read_row(from, row, scratch);
    }
    row_sizes sizes = weight_row_sizes(matrix);
    uint8_t *room = scratch, *rest = room + draft_bytes(matrix);
    row_draft draft = {room + sizes.scales + sizes.biases, room, room + sizes.scales};
    if (matrix->source == WEIGHT_ROUNDED)
        rows_round(matrix->format, (size_t)matrix->columns,
                   weight_read_row(matrix->from, row, rest), draft);
    else if (matrix->source == WEIGHT_TRANSPOSED)
        tiles_read_row(matrix, row, rest, draft.values);
    else if (matrix->source == WEIGHT_REPACKED)
        matrix->packing->read(matrix, row, rest, draft);
    else
        invent_row(matrix, row, draft);
    return (weight_row){draft.values, draft.scales, sizes.biases ? draft.biases : NULL};
}

void weight_read_floats(const weight *matrix, int32_t row, void *scratch, float *values) {
    format_decode(matrix->format, weight_read_row(matrix, row, scratch), 0, (size_t)matrix->columns,
                  values);
}

/* ---- Forgetting ------------------------------------------------------------------------------ */

static void forget_pieces(const weight *matrix, int32_t first, int32_t end) {
    const weight_piece *last = matrix->pieces + matrix->piece_count - 1;
    for (const weight_piece *piece = find_piece(matrix, first); first < end; piece++) {
        int32_t stop = piece < last ? MIN(end, piece[1].first_row) : end;
        row_pattern pattern = piece->pattern;
        int32_t low = pattern_row(pattern, first - piece->first_row);
        int32_t high = pattern_row(pattern, stop - 1 - piece->first_row) + 1;
        if (pattern.order) {
            low -= low % pattern.period;
            high = ROUND_UP(high, pattern.period);
        }
        weight_forget_rows(piece->from, low, high - low);
        first = stop;
    }
}

void weight_forget_rows(const weight *matrix, int32_t first, int32_t count) {
    if (matrix->source == WEIGHT_VIEW) {
        forget_pieces(matrix, first, first + count);
    } else if (matrix->source == WEIGHT_ROUNDED) {
        weight_forget_rows(matrix->from, first, count);
    } else if (matrix->source == WEIGHT_TRANSPOSED) {
        /* Each row draws on all of its matrix, which is therefore kept until its last row. */
        int32_t each = matrix->from->columns, start = first / each, stop = (first + count) / each;
        weight_forget_rows(matrix->from, start * matrix->columns, (stop - start) * matrix->columns);
    } else if (matrix->source == WEIGHT_REPACKED) {
        matrix->packing->forget(matrix, first, count);
    } else if (matrix->mapped) {
        row_sizes sizes = weight_row_sizes(matrix);
        uint64_t start = (uint64_t)first, rows = (uint64_t)count;
        ranges_forget(matrix->data.values, start * sizes.values, rows * sizes.values);
        ranges_forget(matrix->data.scales, start * sizes.scales, rows * sizes.scales);
        ranges_forget(matrix->data.biases, start * sizes.biases, rows * sizes.biases);
    }
}
