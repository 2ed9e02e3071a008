/* Reads the CPU's panels, as cpu/kernels.h and cpu/runs.h describe them. */
#pragma once

#include "backend/cuda/kernels/panels_arguments.h"
#include "backend/cuda/kernels/places.cuh"

#include <cuda_bf16.h>

constexpr int PANEL_BLOCK = 32; /* columns */

/* As source_row. Every array of a panel ends in a dimension for its rows. */
struct panel_row {
    const cuda_panels &part;
    const cuda_format &format;
    const uint8_t *panel;
    int lane;
    bool is_real; /* and not a row that pads a tile */
    float factor = 1;

    DEVICE panel_row(const cuda_panels &own, const uint8_t *record, int row)
        : part(own), format(own.format), is_real(row < own.member_rows) {
        row = is_real ? row : 0;
        panel = record + part.panels_at + (row >> shift_of(part.panel_rows)) * part.panel_bytes;
        lane = row & (part.panel_rows - 1);
        if (format.scales == SCALES_E4M3_TIMES)
            factor = at<float>(panel, 0);
        if (format.codes == CODES_BOOK)
            factor = format.book_factor;
    }

    static DEVICE int shift_of(int power) {
        return 31 - __clz(power);
    }

    template <class T> DEVICE const T &at(const uint8_t *array, int index) const {
        return ((const T *)array)[index * part.panel_rows + lane];
    }

    DEVICE const uint8_t *after(const uint8_t *array, int row_bytes) const {
        return array + row_bytes * part.panel_rows;
    }

    DEVICE float item(const uint8_t *array, int index) const {
        return format.type == FLOAT_F32   ? at<float>(array, index)
               : format.type == FLOAT_F16 ? (float)at<half>(array, index)
                                          : (float)at<nv_bfloat16>(array, index);
    }

    DEVICE uint32_t byte_in_words(const uint8_t *array, int index) const {
        return ((const uint8_t *)&at<uint32_t>(array, index >> 2))[index & 3];
    }

    DEVICE const uint8_t *header(int column) const {
        const cpu_spans &spans = part.spans;
        return after(panel, spans.lead +
                                (column >> shift_of(spans.columns)) * (spans.header + spans.body));
    }

    DEVICE const uint8_t *body(int column) const {
        const bool is_last = (column | (part.spans.columns - 1)) + 1 >= part.columns;
        return after(header(column), is_last ? part.spans.last_header : part.spans.header);
    }

    /* Of a span, or of a column of floats. */
    DEVICE const uint8_t *start_of(int column) const {
        return format.bits ? header(column)
                           : after(panel, column * (format.type == FLOAT_F32 ? 4 : 2));
    }

    /* Within its span, like the next. */
    DEVICE int group(int column) const {
        return (column & (part.spans.columns - 1)) >> shift_of(format.group);
    }

    DEVICE int block(int column) const {
        return (column & (part.spans.columns - 1)) / PANEL_BLOCK;
    }

    DEVICE float unit(int column, int kind) const {
        return at<half>(header(column), kind);
    }

    DEVICE int count(int column, int kind) const {
        const int own = group(column);
        if (format.codes == CODES_BOOK)
            return 2 * (byte_in_words(after(header(column), 2), own / 2) >> own % 2 * 4 & 15) + 1;
        if (format.scales != SCALES_STEPPED)
            return byte_in_words(header(column), own);
        if (format.offset != OFFSET_MINIMUM)
            return (int8_t)byte_in_words(after(header(column), 2), own);
        const uint8_t *steps = after(header(column), 4);
        return format.group == 16 ? byte_in_words(steps, own) >> 4 * kind & 15
                                  : byte_in_words(steps, own + 8 * kind);
    }

    DEVICE float scale(int column) const {
        if (format.scales == SCALES_STEPPED || format.codes == CODES_BOOK)
            return unit(column, 0) * count(column, 0);
        if (format.scales == SCALES_FLOAT)
            return format.codes == CODES_E4M3 ? at<float>(header(column), 0)
                                              : item(header(column), group(column));
        return format.scales == SCALES_E8M0 ? ldexpf(1, count(column, 0) - 127)
                                            : small_float(count(column, 0), 8);
    }

    DEVICE float bias(int column) const {
        return format.offset == OFFSET_BIAS      ? item(header(column), 1)
               : format.offset == OFFSET_MINIMUM ? -unit(column, 1) * count(column, 1)
                                                 : 0;
    }

    /* Only for floats. */
    DEVICE float value(int column) const {
        return column < part.columns ? item(panel, column) : 0;
    }

    /* The codes of a unit, a byte each. Not for codebooks, like the next. */
    DEVICE uint32_t four_codes(int column) const {
        const uint8_t *words = after(body(column), block(column) * format.bits * 4);
        const int unit = column % PANEL_BLOCK / 4, word = unit * format.bits / 8;
        if (format.codes == CODES_E4M3)
            return at<uint16_t>(words, 2 * unit) | at<uint16_t>(words, 2 * unit + 1) << 16;
        const int shift = unit * format.bits % 8, low = min(format.bits, 8 - shift);
        uint32_t codes = at<uint32_t>(words, word) >> shift & ((1 << low) - 1) * 0x01010101u;
        if (low < format.bits)
            codes |=
                (at<uint32_t>(words, word + 1) & ((1 << (format.bits - low)) - 1) * 0x01010101u)
                << low;
        return codes;
    }

    DEVICE float level(int code) const {
        return format.codes == CODES_WHOLE
                   ? code - ((format.offset == OFFSET_CENTER) << (format.bits - 1))
               : format.codes == CODES_IQ4  ? iq4_level(code)
               : format.codes == CODES_E2M1 ? small_float(code, 4)
                                            : small_float(code, 8);
    }

    /* Of a codebook's entry. The sign of a nudged one follows it. */
    DEVICE uint32_t index(tile_format tiles, int column) const {
        const int count = SUPER_COLUMNS / book_entry_levels(tiles);
        const int bits = high_bits(tiles), plane = count * bits / 8;
        const int own = column % SUPER_COLUMNS / book_entry_levels(tiles);
        const uint8_t *lows = body(column);
        const uint32_t high =
            bits ? at<uint8_t>(lows, count + (own & (plane - 1))) >> (own >> shift_of(plane)) * bits
                 : 0;
        return at<uint8_t>(lows, own) | (high & ((1 << bits) - 1)) << 8;
    }

    static DEVICE int high_bits(tile_format tiles) {
        return tiles.bits - 8 + (tiles.levels == LEVELS_NUDGED);
    }

    /* Two neighbouring columns of a block's word, a byte in each half. */
    DEVICE uint32_t two_bytes(const uint8_t *words, int word, int q) const {
        return __byte_perm(at<uint32_t>(words, word), 0, q % 2 ? 0x4342 : 0x4140);
    }

    /* The codes of columns 2q and 2q + 1 of each octet of a block, in the halves of a word. With 1
     * bit, a codebook's signs. */
    template <int BITS>
    DEVICE void read_block(tile_format tiles, int column, int q, float times,
                           uint32_t *codes) const {
        const uint8_t *words = BITS == 16 ? NULL : body(column);
        if (BITS == 1)
            words = after(words, SUPER_COLUMNS / book_entry_levels(tiles) * tiles.bits / 8);
        if (BITS != 16)
            words = after(words, block(column) * BITS * 4);
        UNROLLED
        for (int octet = 0; octet < 4; octet++) {
            const int first = column + 8 * octet + 2 * q, bit = (2 * octet + q / 2) * BITS;
            uint32_t both;
            if (BITS == 16) {
                both = round_pair(value(first) * times, value(first + 1) * times);
            } else if (BITS == 1) {
                both = two_bytes(words, 0, q) >> (q / 2 * 4 + 3 - octet);
            } else if (BITS == 8 && format.codes == CODES_E4M3) {
                both = __byte_perm(at<uint16_t>(words, 4 * octet + q), 0, 0x4140);
            } else {
                both = two_bytes(words, BITS == 4 ? octet : bit / 8, q);
                if (8 % BITS && bit % 8 + BITS > 8)
                    both |= two_bytes(words, bit / 8 + 1, q) << 8;
                both >>= bit % 8;
            }
            codes[2 * octet] = both & ((1 << BITS) - 1) * BOTH_HALVES;
        }
    }
};
