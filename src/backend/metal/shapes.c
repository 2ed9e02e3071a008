#include "backend/metal/shapes.h"

#include "backend/gpu/kernels.h"
#include "base/buffer.h"
#include "base/embedded.h"
#include "base/memory.h"

#include <assert.h>

extern const embedded_file metal_files[];

/* In the order of kernels/common.metal. */
static const char *const constant_names[METAL_CONSTANTS] = {
    "BITS",        "TYPE", "CODES",    "UNIT",    "TOKENS",    "RAGGED",
    "SLICE",       "SIZE", "INT8",     "QUERIES", "KEY_UNITS", "VALUE_UNITS",
    "VALUE_START", "TAPS", "KEY_SIZE", "SCALES",  "OFFSET",    "UNIT_GROUPS",
};

enum { TILE_ROWS = 64, TILE_TOKENS = 32, UNIT_BYTES = 8 * sizeof(float) };

/* The other kernels have as many threads as the host says. */
static const struct {
    const char *name;
    uint32_t simdgroups;
} sizes[] = {{"matmul_few", 4}, {"matmul_tile", 4}, {"route", 1}, {"heads", 1},
             {"attend", 4},     {"merge", 1},       {"recur", 4}, {"sample", 8}};

static uint32_t *constant_in(metal_shape *shape, const char *name) {
    size_t index = 0;
    while (index < METAL_CONSTANTS && strcmp(constant_names[index], name) != 0)
        index++;
    assert(index < METAL_CONSTANTS);
    return &shape->constants[index];
}

metal_shape metal_shape_of(const gpu_kernel_spec *spec) {
    metal_shape shape = {spec->name, spec->threads, .spread = 1};
    for (int i = 0; i < GPU_MAX_CONSTANTS && spec->constants[i].name; i++)
        *constant_in(&shape, spec->constants[i].name) = spec->constants[i].value;
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (strcmp(sizes[i].name, spec->name) == 0)
            shape.threads = sizes[i].simdgroups * METAL_LANES;
    if (strcmp(spec->name, "matmul_tile") == 0)
        shape.spread = GPU_TILE_ROWS / TILE_ROWS * (*constant_in(&shape, "TOKENS") / TILE_TOKENS);
    if (strcmp(spec->name, "heads") == 0)
        shape.room_bytes = DIV_UP(*constant_in(&shape, "SIZE"), 8) * UNIT_BYTES;
    if (strcmp(spec->name, "attend") == 0) {
        uint32_t queries = *constant_in(&shape, "QUERIES");
        uint32_t units = *constant_in(&shape, "KEY_UNITS");
        bool few = queries == GPU_NARROW_QUERIES;
        shape.function = few ? "attend_few" : "attend_tile";
        shape.room_bytes =
            queries * MAX(units, few ? *constant_in(&shape, "VALUE_UNITS") : 0) * UNIT_BYTES;
    }
    return shape;
}

/* The compiler opens no files, so the headers come first, less their own directives. */
char *metal_source(void) {
    buffer text = {0};
    buffer_add_string(&text, "#include <metal_stdlib>\n");
    for (const embedded_file *file = metal_files; file->name; file++) {
        buffer_add_format(&text, "#line 1 \"%s\"\n", file->name);
        for (const char *line = file->bytes; *line;) {
            size_t length = strcspn(line, "\n");
            if (!string_starts_with(line, "#include") && !string_starts_with(line, "#pragma once"))
                buffer_add(&text, line, length);
            buffer_add_byte(&text, '\n');
            line += length + (line[length] == '\n');
        }
    }
    return buffer_take(&text);
}
