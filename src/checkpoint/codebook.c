#include "checkpoint/codebook.h"

#include "base/memory.h"
#include "checkpoint/codebook_tables.h"

#include <pthread.h>

/* ---- The books ------------------------------------------------------------------------------- */

typedef struct book {
    const uint16_t *ranks;
    size_t count, width;
    int8_t levels[8];
    int8_t *entries;
    float factor; /* of a block's f16 */
} book;

#define BOOK(name, width, factor, ...)                                            \
    {                                                                             \
        name##_RANKS, COUNT_OF(name##_RANKS), width, {__VA_ARGS__},               \
            (int8_t *)(uint64_t[COUNT_OF(name##_RANKS) * (width) / 8]){0}, factor \
    }

static const book books[] = {
    BOOK(IQ1_S, 8, 0.125f, -8, 0, 8),
    BOOK(IQ2_XXS, 8, 0.125f, 8, 25, 43),
    BOOK(IQ2_XS, 8, 0.125f, 8, 25, 43),
    BOOK(IQ2_S, 8, 0.125f, 8, 25, 43),
    BOOK(IQ3_XXS, 4, 0.25f, 4, 12, 20, 28, 36, 44, 52, 62),
    BOOK(IQ3_S, 4, 1, 1, 3, 5, 7, 9, 11, 13, 15),
};

static void fill_books(void) {
    for (const book *each = books; each < books + COUNT_OF(books); each++)
        for (size_t i = 0, bits = 16 / each->width; i < each->count * each->width; i++)
            each->entries[i] = each->levels[each->ranks[i / each->width] >> i % each->width * bits &
                                            ((1 << bits) - 1)];
}

/* The two IQ1 types share one. */
static const book *book_of(format_id id) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_books);
    return &books[id == FORMAT_IQ1_S ? 0 : id - FORMAT_IQ1_M];
}

const int8_t *codebook_entries(format_id id) {
    return book_of(id)->entries;
}

float codebook_factor(format_id id) {
    return book_of(id)->factor;
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

/* `count` bits, at most 16, that start at a bit of a little-endian string. */
static inline __attribute__((always_inline)) uint32_t field(const uint8_t *bytes, int bit,
                                                            int count) {
    uint32_t word = 0;
#pragma GCC unroll 3
    for (int i = 0; i < 3; i++)
        if (8 * i < bit % 8 + count)
            word |= (uint32_t)bytes[bit / 8 + i] << 8 * i;
    return word >> bit % 8 & ((1u << count) - 1);
}

/* Seven signs are stored, and the eighth makes the number of minuses even. */
static uint32_t even_signs(uint32_t seven) {
    return seven | (uint32_t)__builtin_parity(seven) << 7;
}

/* What a block says of eight columns. */
typedef struct octet {
    uint32_t indices[2];
    uint32_t signs; /* a set bit negates; in IQ1 there is one bit, which subtracts the 1 */
    uint32_t step;  /* half of it, rounded down */
} octet;

/* All but IQ1_M begin with their f16. `i` counts octets, of which a group of 32 columns has four.
 */
static inline __attribute__((always_inline)) octet read_octet(format_id id, const uint8_t *block,
                                                              int i) {
    const uint8_t *at = block + 2;
    int group = i / 4, place = i % 4;
    switch (id) {
    case FORMAT_IQ1_S: /* 32 low bytes; for each group, 4 x 3 high bits, 3 of step and a sign */
        return (octet){{at[i] | field(at + 32, 16 * group + 3 * place, 3) << 8},
                       field(at + 32, 16 * group + 15, 1),
                       field(at + 32, 16 * group + 12, 3)};
    case FORMAT_IQ1_M: /* 32 low bytes; 32 x (3 high bits, a sign); 4 x (4 steps, 4 bits of f16) */
        return (octet){{block[i] | field(block + 32, 4 * i, 3) << 8},
                       field(block + 32, 4 * i + 3, 1),
                       field(block + 48, i / 8 * 16 + i / 2 % 4 * 3, 3)};
    case FORMAT_IQ2_XXS: /* for each group: 4 indices, 4 x 7 signs, a step */
        return (octet){{at[8 * group + place]},
                       even_signs(field(at, 64 * group + 32 + 7 * place, 7)),
                       field(at, 64 * group + 60, 4)};
    case FORMAT_IQ2_XS: /* 32 x (9 bits of index, 7 signs); 16 steps */
        return (octet){{field(at, 16 * i, 9)},
                       even_signs(field(at, 16 * i + 9, 7)),
                       field(at + 64, i / 2 * 4, 4)};
    case FORMAT_IQ2_S: /* 32 low bytes; 256 signs; 32 x 2 high bits; 16 steps */
        return (octet){
            {at[i] | field(at + 64, 2 * i, 2) << 8}, at[32 + i], field(at + 72, i / 2 * 4, 4)};
    case FORMAT_IQ3_XXS: /* 64 indices; for each group, 4 x 7 signs and a step */
        return (octet){{field(at, 16 * i, 8), field(at, 16 * i + 8, 8)},
                       even_signs(field(at + 64, 32 * group + 7 * place, 7)),
                       field(at + 64, 32 * group + 28, 4)};
    default: /* IQ3_S: 64 low bytes; 64 high bits; 256 signs; 8 steps */
        return (octet){{field(at, 16 * i, 8) | field(at + 64, 2 * i, 1) << 8,
                        field(at, 16 * i + 8, 8) | field(at + 64, 2 * i + 1, 1) << 8},
                       at[72 + i],
                       field(at + 104, 4 * group, 4)};
    }
}

enum { IQ1_M_UNIT = 49 }; /* its f16 lies in the high halves of every other byte from this one */

static uint16_t read_half(format_id id, const uint8_t *block) {
    if (id != FORMAT_IQ1_M)
        return (uint16_t)field(block, 0, 16);
    uint32_t half = 0;
    for (int i = 0; i < 4; i++)
        half |= (uint32_t)(block[IQ1_M_UNIT + 2 * i] >> 4) << 4 * i;
    return (uint16_t)half;
}

void codebook_set_unit(format_id id, uint8_t *block, float value) {
    if (id != FORMAT_IQ1_M)
        float_store(FLOAT_F16, block, 0, value);
    for (int i = 0; id == FORMAT_IQ1_M && i < 4; i++) {
        uint8_t *byte = &block[IQ1_M_UNIT + 2 * i];
        *byte = (uint8_t)((*byte & 15) | float_to_f16(value) >> 4 * i << 4);
    }
}

static inline __attribute__((always_inline)) void
split_octets(const format_id id, const uint8_t *restrict block, codebook_fields *restrict fields) {
    const int each = id >= FORMAT_IQ3_XXS ? 2 : 1;
#pragma GCC unroll 32 /* so that every field's place is a constant */
    for (int i = 0; i < SUPER_COLUMNS / 8; i++) {
        octet found = read_octet(id, block, i);
        for (int j = 0; j < each; j++)
            fields->indices[i * each + j] = (uint16_t)found.indices[j];
        fields->signs[i] = (uint8_t)found.signs;
        fields->steps[i / 2] = (uint8_t)found.step;
    }
}

void codebook_split(format_id id, const uint8_t *block, codebook_fields *fields) {
    fields->half = read_half(id, block);
    switch (id) {
#define SPLIT_AS(id)                     \
    case id:                             \
        split_octets(id, block, fields); \
        break
        SPLIT_AS(FORMAT_IQ1_S);
        SPLIT_AS(FORMAT_IQ1_M);
        SPLIT_AS(FORMAT_IQ2_XXS);
        SPLIT_AS(FORMAT_IQ2_XS);
        SPLIT_AS(FORMAT_IQ2_S);
        SPLIT_AS(FORMAT_IQ3_XXS);
    default:
        split_octets(FORMAT_IQ3_S, block, fields);
    }
}

void codebook_expand(format_id id, const uint8_t *block, codebook_block *expanded) {
    const book *own = book_of(id);
    codebook_fields fields;
    codebook_split(id, block, &fields);
    expanded->unit = float_from_f16(fields.half) * own->factor;
    for (size_t i = 0; own->width == 4 && i < SUPER_COLUMNS / 4; i++)
        memcpy(expanded->levels + 4 * i, own->entries + (size_t)4 * fields.indices[i], 4);
    for (size_t i = 0; own->width == 8 && i < SUPER_COLUMNS / 8; i++)
        memcpy(expanded->levels + 8 * i, own->entries + (size_t)8 * fields.indices[i], 8);
    int8_t *levels = expanded->levels;
    for (int i = 0; i < SUPER_COLUMNS / 8; i++, levels += 8) {
        expanded->steps[i / 2] = (int8_t)(2 * fields.steps[i / 2] + 1);
        for (int j = 0; j < 8; j++)
            levels[j] = (int8_t)(own == books               ? levels[j] + 1 - 2 * fields.signs[i]
                                 : fields.signs[i] >> j & 1 ? -levels[j]
                                                            : levels[j]);
    }
}
