/* One tensor of a packed module: its codes, scales or zero points. However it is stored, it gives
 * each row of the matrix a line of items. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* A stream is little-endian, and fills whole units. */
typedef enum plane_layout {
    PLANE_ROWS,    /* [row][unit]: each row is a stream */
    PLANE_COLUMNS, /* [unit][row]: the same, transposed */
    PLANE_ACROSS,  /* [item][unit]: each column is a stream */
    PLANE_DOWN,    /* [unit][item]: the same, transposed */
    PLANE_AWQ,     /* as PLANE_ACROSS, of 4 bits; a unit holds rows 0 2 4 6 1 3 5 7 */
} plane_layout;

typedef struct plane {
    const uint8_t *data; /* a place in a file, or NULL if the module lacks the tensor */
    plane_layout layout;
    int32_t rows, items;   /* as stored, for one matrix */
    int32_t bits, unit;    /* of an item; in bytes. Streams that run over rows have units of 4 */
    int32_t height;        /* rows of the matrix that share a stored one; 1 for those streams */
    uint64_t matrix_bytes; /* from one matrix of a stack to the next; 0 if they share the tensor */
} plane;

/* Of an item in a line. A line is a stream, but PLANE_ACROSS and PLANE_DOWN give whole bytes. */
int32_t plane_line_bits(const plane *self);
size_t plane_line_bytes(const plane *self);

/* Writes the lines of `count` rows, `stride` bytes apart. They lie in one tile: see tiles.h.
 * PLANE_AWQ must be read from a tile's first row. */
void plane_read(const plane *self, int32_t matrix, int32_t first, int32_t count, uint8_t *lines,
                size_t stride);
/* Gives back the memory behind rows of a stack whose matrices have `each`. */
void plane_forget(const plane *self, int32_t each, int32_t first, int32_t count);
