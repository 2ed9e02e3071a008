/* Writes a random row of each of MLX's formats, in each of its groups and types.
 *
 * Each is a line of JSON, then its values, scales and biases, then what they decode to as float32:
 * whole, and again in pieces of 32. */
#include "base/memory.h"
#include "checkpoint/weight.h"

#include <stdio.h>

enum { COLUMNS = 768, PIECE = 32 };

static void show(weight_format format) {
    static float scratch[2 * COLUMNS], values[2][COLUMNS];
    weight matrix = {"", 1, COLUMNS, format, WEIGHT_RANDOM, .seed = format.id, .spread = 1};
    weight_row row = weight_read_row(&matrix, 0, scratch);
    row_sizes sizes = weight_row_sizes(&matrix);
    format_decode(format, row, 0, COLUMNS, values[0]);
    for (size_t at = 0; at < COLUMNS; at += PIECE)
        format_decode(format, row, at, PIECE, values[1] + at);
    printf("{\"name\": \"%s\", \"type\": \"%s\", \"group\": %d, \"sizes\": [%zu, %zu, %zu, %zu]}\n",
           format_table[format.id].name, format_name((weight_format){format.type}), format.group,
           sizes.values, sizes.scales, sizes.biases, sizeof values);
    fwrite(row.values, 1, sizes.values, stdout);
    if (sizes.scales)
        fwrite(row.scales, 1, sizes.scales, stdout);
    if (sizes.biases)
        fwrite(row.biases, 1, sizes.biases, stdout);
    fwrite(values, 1, sizeof values, stdout);
}

int main(void) {
    for (format_id id = 0; format_table[id].mode != MODE_NONE; id++)
        for (int32_t group = 0; group <= format_table[id].max_group; group++)
            for (float_type type = FLOAT_F32; format_has_group(id, group) && type <= FLOAT_BF16;
                 type++)
                show((weight_format){type, id, group});
    return 0;
}
