#include "checkpoint/weight.h"

#include "base/memory.h"
#include "base/ranges.h"
#include "checkpoint/rows.h"
#include "checkpoint/tiles.h"

size_t weight_value_bytes(const weight *matrix) {
    size_t bits = (size_t)matrix->format.bits, columns = (size_t)matrix->columns;
    return bits ? columns * bits / 8 : columns * float_bytes(matrix->format.type);
}

size_t weight_scale_bytes(const weight *matrix) {
    weight_format format = matrix->format;
    size_t each = format.mode == MODE_AFFINE ? float_bytes(format.type) : 1;
    return format.bits ? (size_t)(matrix->columns / format.group) * each : 0;
}

static size_t bias_bytes(const weight *matrix) {
    return matrix->format.mode == MODE_AFFINE ? weight_scale_bytes(matrix) : 0;
}

static size_t row_bytes(const weight *matrix) {
    return weight_value_bytes(matrix) + weight_scale_bytes(matrix) + bias_bytes(matrix);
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
    if (is_copied(matrix))
        return ROUND_UP(row_bytes(matrix), 16);
    if (matrix->source == WEIGHT_STORED || matrix->source == WEIGHT_VIEW)
        return matrix->piece_scratch_bytes;
    return draft_bytes(matrix) + (matrix->from ? weight_scratch_bytes(matrix->from) : 0);
}

/* ---- Reading --------------------------------------------------------------------------------- */

static weight_row stored_row(const weight *matrix, int32_t row) {
    weight_row found = matrix->data;
    found.values += (size_t)row * weight_value_bytes(matrix);
    if (matrix->format.bits)
        found.scales += (size_t)row * weight_scale_bytes(matrix);
    if (bias_bytes(matrix))
        found.biases += (size_t)row * bias_bytes(matrix);
    return found;
}

static weight_row copied_row(const weight *matrix, uint64_t row, uint8_t *room) {
    size_t values = weight_value_bytes(matrix), scales = weight_scale_bytes(matrix);
    weight_row found = {ranges_read(matrix->data.values, row * values, values, room)};
    if (scales)
        found.scales = ranges_read(matrix->data.scales, row * scales, scales, room + values);
    if (bias_bytes(matrix))
        found.biases =
            ranges_read(matrix->data.biases, row * scales, scales, room + values + scales);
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

/* The floats of a rounded weight, which may be written to `room`. */
static const weight *unrounded(const weight *matrix, weight *room) {
    if (matrix->from)
        return matrix->from;
    *room = *matrix;
    room->format = (weight_format){matrix->format.type};
    room->source = WEIGHT_STORED;
    return room;
}

weight_row weight_read_row(const weight *matrix, int32_t row, void *scratch) {
    if (matrix->source == WEIGHT_STORED)
        return is_copied(matrix) ? copied_row(matrix, (uint64_t)row, scratch)
                                 : stored_row(matrix, row);
    if (matrix->source == WEIGHT_VIEW) {
        const weight *from = weight_follow(matrix, &row);
        return weight_read_row(from, row, scratch);
    }
    uint8_t *room = scratch, *biases = room + weight_scale_bytes(matrix);
    row_draft draft = {room, biases, biases + bias_bytes(matrix)};
    if (matrix->source == WEIGHT_ROUNDED) {
        weight stored;
        const weight *floats = unrounded(matrix, &stored);
        rows_round(matrix, weight_read_row(floats, row, room + draft_bytes(matrix)).values, draft);
    } else if (matrix->source == WEIGHT_TRANSPOSED) {
        tiles_read_row(matrix, row, room + draft_bytes(matrix), draft.values);
    } else {
        rows_invent(matrix, row, draft);
    }
    return (weight_row){draft.values, draft.scales, bias_bytes(matrix) ? biases : NULL};
}

void weight_read_floats(const weight *matrix, int32_t row, void *scratch, float *values) {
    weight_decode(matrix->format, weight_read_row(matrix, row, scratch), 0, (size_t)matrix->columns,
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
        weight stored;
        weight_forget_rows(unrounded(matrix, &stored), first, count);
    } else if (matrix->source == WEIGHT_TRANSPOSED) {
        /* Each row draws on all of its matrix, which is therefore kept until its last row. */
        int32_t each = matrix->from->columns, start = first / each, stop = (first + count) / each;
        weight_forget_rows(matrix->from, start * matrix->columns, (stop - start) * matrix->columns);
    } else if (matrix->mapped) {
        uint64_t values = weight_value_bytes(matrix), scales = weight_scale_bytes(matrix);
        ranges_forget(matrix->data.values, first * values, count * values);
        ranges_forget(matrix->data.scales, first * scales, count * scales);
        ranges_forget(matrix->data.biases, first * scales, count * (uint64_t)bias_bytes(matrix));
    }
}
