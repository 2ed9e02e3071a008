#include "checkpoint/views.h"

#include "base/memory.h"
#include "checkpoint/tiles.h"

/* Has no rows yet. */
static weight *new_view(checkpoint *source, const weight *like, int32_t count,
                        weight_piece **pieces) {
    *pieces = checkpoint_allocate(source, (size_t)count, sizeof **pieces);
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (matrix)
        *matrix = (weight){like->name,          0,           like->columns,
                           like->format,        WEIGHT_VIEW, .pieces = *pieces,
                           .piece_count = count};
    return matrix;
}

static void add_piece(weight *matrix, weight_piece *piece, const weight *from,
                      row_pattern pattern) {
    size_t needed = weight_scratch_bytes(from);
    *piece = (weight_piece){from, pattern, matrix->rows};
    matrix->rows += from->rows / pattern.period * pattern.run;
    matrix->piece_scratch_bytes = MAX(matrix->piece_scratch_bytes, needed);
}

const weight *view_pick(checkpoint *source, const weight *from, row_pattern pattern) {
    if (!pattern.order && pattern.run == pattern.period)
        return from;
    weight_piece *piece;
    weight *matrix = new_view(source, from, 1, &piece);
    if (!matrix)
        return NULL;
    add_piece(matrix, piece, from, pattern);
    return matrix;
}

const float *view_pick_floats(checkpoint *source, const float *from, int32_t count,
                              row_pattern pattern) {
    if (!from || !source->has_files || (!pattern.order && pattern.run == pattern.period))
        return from;
    count = count / pattern.period * pattern.run;
    float *values = checkpoint_allocate(source, (size_t)count, sizeof *values);
    for (int32_t i = 0; values && i < count; i++)
        values[i] = from[pattern_row(pattern, i)];
    return values;
}

weight *view_stack(checkpoint *source, const weight *const *parts, int32_t count) {
    weight_piece *pieces;
    weight *matrix = new_view(source, parts[0], count, &pieces);
    for (int32_t i = 0; matrix && i < count; i++) {
        if (!formats_equal(parts[i]->format, matrix->format))
            fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                      "%s and %s differ in format, but must have one; convert the model again",
                      matrix->name, parts[i]->name);
        add_piece(matrix, &pieces[i], parts[i], (row_pattern){parts[i]->rows, parts[i]->rows});
    }
    return checkpoint_ok(source) ? matrix : NULL;
}

const weight *view_transpose(checkpoint *source, const weight *from, int32_t rows) {
    weight *matrix = checkpoint_allocate(source, 1, sizeof *matrix);
    if (!matrix)
        return NULL;
    *matrix = (weight){from->name,
                       from->rows / rows * from->columns,
                       rows,
                       {from->format.type},
                       WEIGHT_TRANSPOSED,
                       .from = from};
    if (!tiles_make_room(&source->tiles, matrix))
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    matrix->tiles = source->tiles;
    return checkpoint_ok(source) ? matrix : NULL;
}
