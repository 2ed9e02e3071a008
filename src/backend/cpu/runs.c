#include "backend/cpu/runs.h"

#include "base/memory.h"
#include "checkpoint/codebook.h"

#include <pthread.h>

enum { WORD_BYTES = 4, OCTETS = SUPER_COLUMNS / 8, SIGN = 8 };

/* ---- Codebooks ------------------------------------------------------------------------------- */

#define BOOK(id, width, high_bits, has_signs) \
    [(id)-FORMAT_IQ1_S] = {width, high_bits, has_signs, .words = (uint32_t[256 << (high_bits)]){0}}

static cpu_codebook books[] = {
    BOOK(FORMAT_IQ1_S, 8, 4, false),  BOOK(FORMAT_IQ1_M, 8, 4, false),
    BOOK(FORMAT_IQ2_XXS, 8, 0, true), BOOK(FORMAT_IQ2_XS, 8, 1, true),
    BOOK(FORMAT_IQ2_S, 8, 2, true),   BOOK(FORMAT_IQ3_XXS, 4, 0, true),
    BOOK(FORMAT_IQ3_S, 4, 1, true),
};

/* Codes go to the levels in the order in which they turn up. None is 0, and no book has over 8. */
static uint32_t code_of(cpu_codebook *book, int32_t level) {
    uint32_t code = 0;
    while (book->levels[code] && book->levels[code] != level)
        code++;
    book->levels[code] = (int8_t)level;
    book->levels[code + SIGN] = (int8_t)-level;
    return code;
}

static void fill_books(void) {
    for (size_t i = 0; i < COUNT_OF(books); i++) {
        cpu_codebook *book = &books[i];
        const format_id id = (format_id)(FORMAT_IQ1_S + i);
        const int8_t *entries = codebook_entries(id);
        const int32_t count = 256 << book->high_bits, stored = book->has_signs ? count : count / 2;
        book->factor = codebook_factor(id);
        for (int32_t entry = 0; entry < count; entry++) {
            int32_t added = book->has_signs ? 0 : entry < stored ? 1 : -1;
            for (int32_t at = 0; at < book->width; at++)
                ((uint32_t *)book->words)[entry] |=
                    code_of(book, entries[entry % stored * book->width + at] + added)
                    << (at % 4 * 8 + at / 4 * 4);
        }
    }
}

const cpu_codebook *cpu_codebook_find(format_id id) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (format_table[id].codes != CODES_BOOK)
        return NULL;
    pthread_once(&once, fill_books);
    return &books[id - FORMAT_IQ1_S];
}

/* ---- Packing --------------------------------------------------------------------------------- */

run_sizes cpu_run_sizes(weight_format format, size_t columns) {
    const format_traits *traits = &format_table[format.id];
    const size_t groups = columns / (size_t)format.group, body = columns / 8 * (size_t)traits->bits;
    if (traits->codes == CODES_BOOK) {
        const cpu_codebook *book = &books[format.id - FORMAT_IQ1_S];
        size_t index_bits = columns / (size_t)book->width * (size_t)(8 + book->high_bits);
        return (run_sizes){2, 2 + groups / 2, (index_bits + (book->has_signs ? columns : 0)) / 8};
    }
    if (traits->scales == SCALES_FLOAT)
        return (run_sizes){0, groups * float_bytes(format.type), body};
    size_t units = traits->offset == OFFSET_MINIMUM ? 4 : 2;
    return (run_sizes){units, units + groups * (size_t)traits->scale_bytes, body};
}

/* Spreads `bytes` over a row's place in arrays of items of 2 or 4 bytes, and returns their end. */
static inline uint8_t *spread(const void *source, size_t bytes, const size_t item, uint8_t *arrays,
                              size_t lane, size_t rows) {
    for (size_t done = 0; done < bytes; done += item, arrays += rows * item)
        memcpy(arrays + lane * item, (const uint8_t *)source + done, item);
    return arrays;
}

void cpu_run_pack_header(weight_format format, run_sizes sizes, const uint8_t *scales, uint8_t *run,
                         size_t lane, size_t rows) {
    if (sizes.units)
        spread(scales + SUPER_UNIT_BYTES, sizes.header - sizes.units, WORD_BYTES,
               spread(scales, sizes.units, 2, run, lane, rows), lane, rows);
    else if (format.type == FLOAT_F32)
        spread(scales, sizes.header, 4, run, lane, rows);
    else
        spread(scales, sizes.header, 2, run, lane, rows);
}

/* Bit i of four goes to the bottom of byte i. */
static uint32_t bits_to_bytes(uint32_t four) {
    return four * 0x00204081u & 0x01010101u;
}

void cpu_run_pack_book(weight_format format, const uint8_t *block, uint8_t *run, size_t lane,
                       size_t rows) {
    const cpu_codebook *book = &books[format.id - FORMAT_IQ1_S];
    codebook_fields fields;
    codebook_split(format.id, block, &fields);

    const size_t groups = SUPER_COLUMNS / (size_t)format.group, stride = format.group / 16;
    uint64_t steps = 0;
    for (size_t group = 0; group < groups; group++)
        steps |= (uint64_t)fields.steps[group * stride] << 4 * group;
    run = spread(&fields.half, 2, 2, run, lane, rows);
    run = spread(&steps, groups / 2, WORD_BYTES, run, lane, rows);

    const size_t count = SUPER_COLUMNS / (size_t)book->width, bits = (size_t)book->high_bits;
    for (size_t i = 0; !book->has_signs && i < OCTETS; i++)
        fields.indices[i] |= (uint16_t)(fields.signs[i] << (7 + bits));
#pragma GCC unroll 8
    for (size_t i = 0; i < count; i++, run += rows)
        run[lane] = (uint8_t)fields.indices[i];
    for (size_t i = 0, plane = count * bits / 8; i < plane; i++, run += rows) {
        unsigned high = 0;
        for (size_t at = i, shift = 0; at < count; at += plane, shift += bits)
            high |= (unsigned)fields.indices[at] >> 8 << shift;
        run[lane] = (uint8_t)high;
    }
    for (size_t first = 0; book->has_signs && first < OCTETS; first += 4) {
        uint32_t word = 0;
#pragma GCC unroll 4
        for (size_t i = 0; i < 4; i++) {
            uint32_t signs = fields.signs[first + i];
            word |= (bits_to_bytes(signs & 15) | bits_to_bytes(signs >> 4) << 4) << (3 - i);
        }
        run = spread(&word, WORD_BYTES, WORD_BYTES, run, lane, rows);
    }
}
