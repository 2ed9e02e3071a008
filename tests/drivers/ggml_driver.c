/* Usage: ggml_driver TYPE COLUMNS [FACTOR] < ROWS
 * Decodes rows of one of GGUF's types to float32: whole, and again in pieces of 32. Before them
 * comes a uint64, the size of the rows in their format. Row r has the factor (r + 1) * FACTOR. */
#include "checkpoint/ggml.h"

#include <stdio.h>
#include <stdlib.h>

enum { MAX_ROWS = 64, MAX_COLUMNS = 4096, PIECE = 32 };

int main(int argc, char **argv) {
    static float stored[MAX_ROWS * MAX_COLUMNS], scratch[2 * MAX_COLUMNS], values[2][MAX_COLUMNS];
    float factors[MAX_ROWS];
    for (int i = 0; i < MAX_ROWS; i++)
        factors[i] = argc > 3 ? (float)(i + 1) * strtof(argv[3], NULL) : 1;
    const ggml_layout *layout = ggml_layout_find((uint32_t)strtol(argv[1], NULL, 10));
    weight matrix = {"", .columns = (int32_t)strtol(argv[2], NULL, 10)};
    if (!layout ||
        !ggml_layout_bind(layout, (const uint8_t *)stored, argc > 3 ? factors : NULL, &matrix))
        return 1;
    size_t columns = (size_t)matrix.columns;
    size_t row_bytes = ggml_layout_bytes(layout, columns);
    matrix.rows = (int32_t)fread(stored, row_bytes, MAX_ROWS, stdin);
    fwrite(&(uint64_t){weight_bytes(&matrix)}, sizeof(uint64_t), 1, stdout);
    for (int32_t i = 0; i < matrix.rows; i++) {
        weight_row row = weight_read_row(&matrix, i, scratch);
        format_decode(matrix.format, row, 0, columns, values[0]);
        for (size_t at = 0; at < columns; at += PIECE)
            format_decode(matrix.format, row, at, PIECE, values[1] + at);
        fwrite(values[0], sizeof(float), columns, stdout);
        fwrite(values[1], sizeof(float), columns, stdout);
    }
    return 0;
}
