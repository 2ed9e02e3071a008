/* Opens a run of a panel, whose layout backend/cpu/runs.h gives, into what the dot product takes:
 * float scales for each span of the input, and blocks of codes. */
#pragma once

#include "backend/cpu/kernels/matmul.h"

enum { RUN_BLOCKS = SUPER_COLUMNS / BLOCK_COLUMNS, RUN_SPANS = SUPER_COLUMNS / 16 };
enum { WIDE_RUN_VECTORS = RUN_BLOCKS * BLOCK_UNITS * PANEL_VECTORS };

/* What a matmul needs to know of its format. */
typedef struct run_format {
    weight_format format;
    input_form form;
    bool biased;
    int32_t bits; /* of the blocks */
    const cpu_codebook *book;
    bool has_table;
    int8_t table[16]; /* levels, plus the form's center */
    run_sizes sizes;  /* of a whole run */
} run_format;

/* There are scales for each span of 16, and otherwise for each block. */
typedef struct opened_run {
    vf scales[RUN_SPANS][PANEL_VECTORS];
    vf biases[RUN_SPANS][PANEL_VECTORS];
    vu entries[RUN_BLOCKS * 4 * PANEL_VECTORS]; /* a codebook's, as blocks */
    const uint8_t *blocks;
    int32_t block_count;
} opened_run;

/* Where the dot product cannot take signed codes, they are centered on their largest size. */
static int32_t level_center(weight_format format) {
    const code_kind codes = format_table[format.id].codes;
    if (codes == CODES_WHOLE)
        return DOT_TAKES_SIGNED && format_bits(format) == 8 ? 0 : format_center(format);
    if (DOT_TAKES_SIGNED)
        return 0;
    if (codes == CODES_IQ4)
        return 127;
    return format.id == FORMAT_IQ3_XXS                               ? 62
           : format.id == FORMAT_IQ3_S || format.id < FORMAT_IQ2_XXS ? 16
                                                                     : 43;
}

/* Summed in halves, wide codes leave even inputs fewer steps the longer a span is. In these spans,
 * the error has about twice the variance of 255 steps for 32 columns, or for 8-bit weights less. */
static input_form form_of(weight_format format) {
    input_form form = {input_span(format)};
    if (!format_has_runs(format))
        return form;
    form.has_start = format_table[format.id].offset != OFFSET_MINIMUM;
    form.center = level_center(format);
    form.whole_scales = DOT_SUMS_HALVES;
    if (DOT_SUMS_HALVES && form.center > 64)
        form.span = format.id == FORMAT_SYMMETRIC8 ? 8 : 16;
    return form;
}

static run_format describe_runs(weight_format format) {
    const format_traits *traits = &format_table[format.id];
    run_format how = {
        format,
        form_of(format),
        .biased = traits->offset == OFFSET_MINIMUM,
        .bits = traits->codes == CODES_BOOK ? 4 : traits->bits,
        .book = cpu_codebook_find(format.id),
        .has_table = traits->codes != CODES_WHOLE,
        .sizes = cpu_run_sizes(format, SUPER_COLUMNS),
    };
    const int8_t *levels = how.book ? how.book->levels : iq4_levels;
    for (size_t i = 0; i < sizeof how.table; i++)
        how.table[i] = (int8_t)(levels[i] + how.form.center);
    return how;
}

/* ---- Scales ---------------------------------------------------------------------------------- */

INLINE void open_floats(const run_format *how, const uint8_t *header, const float_type type,
                        opened_run *opened) {
    const int32_t spans = opened->block_count * (how->form.span == 16 ? 2 : 1);
    const int shift = __builtin_ctz((unsigned)how->format.group) - (how->form.span == 16 ? 4 : 5);
    for (int32_t span = 0; span < spans; span++) {
        UNROLLED
        for (size_t v = 0; v < PANEL_VECTORS; v++)
            opened->scales[span][v] =
                load_floats(type, header, (size_t)(span >> shift) * PANEL_VECTORS + v);
    }
}

/* Field `index` of each lane's words. Those of 8 bits are signed. */
INLINE vf load_steps(const uint8_t *words, const int bits, const int index) {
    vu word = vu_load(words + (size_t)(index * bits / 32) * WORD_ROW_BYTES);
    const int shift = index * bits % 32;
    return __builtin_convertvector(
        bits == 8 ? (vi)(word << (24 - shift)) >> 24 : (vi)(word >> shift & 15), vf);
}

/* `bits` is that of a step. Every product is exact. */
INLINE void open_steps(const run_format *restrict how, const uint8_t *restrict header,
                       const int groups, const int bits, const bool biased, const int spans,
                       opened_run *restrict opened) {
    const bool is_book = bits == 4 && !biased, take_turns = bits == 4 && biased;
    for (size_t v = 0; v < PANEL_VECTORS; v++) {
        const uint8_t *words = header + how->sizes.units * PANEL_ROWS + v * sizeof(vu);
        vf unit = load_floats(FLOAT_F16, header, v) * (is_book ? how->book->factor : 1);
        vf low_unit = biased ? -load_floats(FLOAT_F16, header, PANEL_VECTORS + v) : unit;
        UNROLLED
        for (int group = 0; group < groups; group++) {
            vf steps = load_steps(words, bits, take_turns ? 2 * group : group);
            UNROLLED
            for (int i = 0; i < spans; i++)
                opened->scales[group * spans + i][v] =
                    is_book ? vf_fma(steps, unit + unit, unit) : steps * unit;
            if (biased)
                opened->biases[group][v] =
                    load_steps(words, bits, take_turns ? 2 * group + 1 : groups + group) * low_unit;
        }
    }
}

static void open_header(const run_format *how, const uint8_t *header, opened_run *opened) {
    const bool halves = how->format.group == 16;
    if (!how->sizes.units && how->format.type == FLOAT_F16)
        open_floats(how, header, FLOAT_F16, opened);
    else if (!how->sizes.units)
        open_floats(how, header, how->format.type, opened);
    else if (how->book && halves)
        open_steps(how, header, 16, 4, false, 1, opened);
    else if (how->book)
        open_steps(how, header, 8, 4, false, 1, opened);
    else if (how->biased && halves)
        open_steps(how, header, 16, 4, true, 1, opened);
    else if (how->biased)
        open_steps(how, header, 8, 8, true, 1, opened);
    else if (halves)
        open_steps(how, header, 16, 8, false, 1, opened);
    else
        open_steps(how, header, 8, 8, false, DOT_SUMS_HALVES ? 2 : 1, opened);
}

/* ---- Codebooks ------------------------------------------------------------------------------- */

/* Loads are what a gather waits for, so one brings two indices. */
INLINE size_t index_at(const uint8_t *indices, const size_t size, const size_t at) {
    uint16_t bytes;
    uint32_t both;
    if (size == 1) {
        memcpy(&bytes, indices + at / 2 * 2, sizeof bytes);
        both = bytes;
    } else {
        memcpy(&both, indices + at / 2 * 4, sizeof both);
    }
    __asm__("" : "+r"(both));
    return at % 2 ? both >> 8 * size : both & (size == 1 ? 0xFF : 0xFFFF);
}

/* words[index], for LANES indices of `size` bytes. Processors' own gathers are seldom faster. */
INLINE vu gather(const uint32_t *words, const uint8_t *indices, const size_t size) {
#define ONE(at) words[index_at(indices, size, at)]
#define FOUR(at) ONE(at), ONE((at) + 1), ONE((at) + 2), ONE((at) + 3)
#if LANES == 4
    return (vu){FOUR(0)};
#elif LANES == 8
    return (vu){FOUR(0), FOUR(4)};
#else
    return (vu){FOUR(0), FOUR(4), FOUR(8), FOUR(12)};
#endif
}

INLINE void gather_entries(const cpu_codebook *book, const uint8_t *indices, const size_t size,
                           const uint8_t *signs, const int width, opened_run *opened) {
    const uint32_t *words = book->words;
    const uint32_t sign_bits = book->has_signs ? 0x88888888u : 0;
    const size_t slot_bytes = PANEL_ROWS * size;
    vu *entries = opened->entries;
    for (size_t block = 0; block < RUN_BLOCKS; block++, signs += WORD_ROW_BYTES) {
        vu minuses[PANEL_VECTORS];
        UNROLLED
        for (size_t v = 0; v < PANEL_VECTORS; v++)
            minuses[v] = vu_load(signs + v * sizeof(vu));
        for (int word = 0; word < 4; word++, indices += 8 / width * slot_bytes) {
            UNROLLED
            for (size_t v = 0; v < PANEL_VECTORS; v++) {
                const uint8_t *own = indices + v * LANES * size;
                vu codes = gather(words, own, size);
                if (width == 4)
                    codes |= gather(words, own + slot_bytes, size) << 4;
                *entries++ = codes | (minuses[v] & sign_bits);
                minuses[v] += minuses[v];
            }
        }
    }
}

static void open_book(const cpu_codebook *book, const uint8_t *body, opened_run *opened) {
    const size_t count = (size_t)(SUPER_COLUMNS / book->width) * PANEL_ROWS;
    const size_t bits = (size_t)book->high_bits, plane = count * bits / 8;
    const uint8_t *signs = book->has_signs ? body + count + plane : body;
    opened->blocks = (const uint8_t *)opened->entries;
    if (!bits) {
        if (book->width == 4)
            gather_entries(book, body, 1, signs, 4, opened);
        else
            gather_entries(book, body, 1, signs, 8, opened);
        return;
    }
    bytes_16 indices[SUPER_COLUMNS / 4 * PANEL_ROWS / 8];
    const uint8_t mask = (uint8_t)((1 << bits) - 1);
    for (size_t first = 0; first < plane; first += sizeof(bytes_16)) {
        halves_8 fields;
        memcpy(&fields, body + count + first, sizeof fields);
        for (size_t at = first; at < count; at += plane, fields >>= (uint16_t)bits) {
            bytes_16 low, high = (bytes_16)fields & mask;
            memcpy(&low, body + at, sizeof low);
            indices[at / 8] = bytes_zip(low, high, 1, false);
            indices[at / 8 + 1] = bytes_zip(low, high, 1, true);
        }
    }
    if (book->width == 4)
        gather_entries(book, (const uint8_t *)indices, 2, signs, 4, opened);
    else
        gather_entries(book, (const uint8_t *)indices, 2, signs, 8, opened);
}

/* ---- Runs ------------------------------------------------------------------------------------ */

/* `columns` is what is left of the row. */
static void open_run(const run_format *how, const uint8_t *header, int32_t columns,
                     opened_run *opened) {
    const run_sizes sizes =
        columns < SUPER_COLUMNS ? cpu_run_sizes(how->format, (size_t)columns) : how->sizes;
    opened->block_count = MIN(columns, SUPER_COLUMNS) / BLOCK_COLUMNS;
    opened->blocks = header + sizes.header * PANEL_ROWS;
    open_header(how, header, opened);
    if (how->book)
        open_book(how->book, opened->blocks, opened);
}

/* How blocks hold their codes: in so many bits, or as one of these. */
enum { IN_TABLE = 0, IN_BYTES = 1 };

INLINE int stored_bits(const int storage) {
    return storage == IN_TABLE ? 4 : storage == IN_BYTES ? 8 : storage;
}

/* A unit, as the dot product takes it. */
INLINE vi load_unit(const uint8_t *block, const int8_t *table, const int storage, const int unit) {
    vi codes = unit_codes(block, stored_bits(storage), unit);
    if (storage == IN_TABLE)
        return vi_look_up(table, codes);
    return DOT_TAKES_SIGNED && storage == 8 ? (vi)((vu)codes ^ 0x80808080u) : codes;
}

INLINE void widen_blocks(const opened_run *opened, const int8_t *restrict table, const int storage,
                         vi *restrict bytes) {
    const uint8_t *restrict block = opened->blocks;
    for (int32_t left = opened->block_count; left > 0; left--) {
        UNROLLED
        for (int unit = 0; unit < BLOCK_UNITS; unit++) {
            UNROLLED
            for (size_t v = 0; v < PANEL_VECTORS; v++)
                *bytes++ = load_unit(block + v * sizeof(vi), table, storage, unit);
        }
        block += (size_t)stored_bits(storage) * WORD_ROW_BYTES;
    }
}

/* Leaves the run's blocks IN_BYTES, if need be by writing them to `room`. */
static void widen_run(const run_format *how, opened_run *opened, vi *room) {
    if (how->bits == 8 && !DOT_TAKES_SIGNED)
        return;
    if (how->has_table)
        widen_blocks(opened, how->table, IN_TABLE, room);
    else if (how->bits == 2)
        widen_blocks(opened, how->table, 2, room);
    else if (how->bits == 3)
        widen_blocks(opened, how->table, 3, room);
    else if (how->bits == 4)
        widen_blocks(opened, how->table, 4, room);
    else if (how->bits == 5)
        widen_blocks(opened, how->table, 5, room);
    else if (how->bits == 6)
        widen_blocks(opened, how->table, 6, room);
    else
        widen_blocks(opened, how->table, 8, room);
    opened->blocks = (const uint8_t *)room;
}

static size_t run_bytes(const run_format *how) {
    return (how->sizes.header + how->sizes.body) * PANEL_ROWS;
}

static void read_runs(weight_format format, const uint8_t *panel, int32_t columns, int32_t lane,
                      float *values) {
    const run_format how = describe_runs(format);
    const int32_t v = lane / LANES, own = lane % LANES;
    opened_run opened;
    vi room[WIDE_RUN_VECTORS];
    for (; columns > 0; columns -= SUPER_COLUMNS, panel += run_bytes(&how)) {
        open_run(&how, panel, columns, &opened);
        widen_run(&how, &opened, room);
        const uint8_t *codes = opened.blocks + (size_t)lane * 4;
        for (int32_t at = 0, span = 0; at < opened.block_count * BLOCK_COLUMNS; span++) {
            float scale = opened.scales[span][v][own];
            float bias = how.biased ? opened.biases[span][v][own] : 0;
            for (const int32_t end = at + (how.form.span == 16 ? 16 : BLOCK_COLUMNS); at < end;
                 at++) {
                uint8_t code = codes[at / 4 * WORD_ROW_BYTES + at % 4];
                int32_t level = (DOT_TAKES_SIGNED ? (int8_t)code : code) - how.form.center;
                *values++ = (float)level * scale + bias;
            }
        }
    }
}
