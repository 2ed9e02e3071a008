/* The panels of the formats that kernels.h calls "in runs": symmetric codes, the K types, IQ4 and
 * the codebooks. A run is SUPER_COLUMNS columns, or the rest of the row. It has a header of scales,
 * and then a body. Each array below has one more dimension, the last, for the panel's rows.
 *
 *   header   float scales   scales[group], in their type
 *            stepped        f16 unit; any f16 unit of minimums; the row's bytes of steps, as
 * uint32[] codebook       f16 unit; half of each step, in 4 bits, as uint32[] body     codes blocks
 *            codebook       the low byte of each index; their high bits; any signs, uint32[block]
 *
 * Taken as one array of bytes, a codebook's high bits are planes: of its n bytes, byte i holds the
 * fields of indices i, i + n and so on, lowest first. Shifted left by i, a word of signs has those
 * of a 4-bit block's word i, in the top bit of each code. */
#pragma once

#include "checkpoint/format.h"

static inline bool format_has_runs(weight_format format) {
    code_kind codes = format_table[format.id].codes;
    return format_mode(format) == MODE_NONE && codes != CODES_E2M1 && codes != CODES_E4M3;
}

/* A codebook, as 4-bit codes for a table of levels. With their signs, a run's entries make the
 * blocks of a format such as IQ4. */
typedef struct cpu_codebook {
    int32_t width;     /* the columns of an entry */
    int32_t high_bits; /* of an index */
    bool has_signs;    /* IQ1's one sign is the top bit of its index instead */
    float factor;      /* of a unit */
    int8_t levels[16];
    const uint32_t *words; /* [entry], as the first word of a block */
} cpu_codebook;

/* NULL for a format that has none. */
const cpu_codebook *cpu_codebook_find(format_id id);

/* Bytes for each row. */
typedef struct run_sizes {
    size_t units, header, body;
} run_sizes;

run_sizes cpu_run_sizes(weight_format format, size_t columns);

/* Each writes one row of a panel of `rows`. The first leaves the blocks to its caller. */
void cpu_run_pack_header(weight_format format, run_sizes sizes, const uint8_t *scales, uint8_t *run,
                         size_t lane, size_t rows);
void cpu_run_pack_book(weight_format format, const uint8_t *block, uint8_t *run, size_t lane,
                       size_t rows);
