/* A range of characters as bytes: in UTF-8, and as escapes. */
#include "grammar/grammar.h"

#include "base/memory.h"

/* A number as digits of `bits` bits each. */
typedef struct digit_code {
    int bits;
    int lead; /* UTF-8's mark on the first digit */
} digit_code;

static term spell_digit(grammar *self, digit_code code, int low, int high) {
    if (code.bits != 4)
        return term_byte(self, code.lead | low, code.lead | high);
    int first = MAX(low, 10) - 10, last = high - 10;
    term letters = term_or(self, term_byte(self, 'a' + first, 'a' + last),
                           term_byte(self, 'A' + first, 'A' + last));
    return term_or(self, term_byte(self, '0' + low, '0' + MIN(high, 9)), letters);
}

/* Cuts the range until the digits after the first either have one value or take every one. */
static term spell_digits(grammar *self, digit_code code, int count, uint32_t low, uint32_t high) {
    if (count == 0 || low > high)
        return low > high ? TERM_NEVER : TERM_EMPTY;
    int shift = code.bits * (count - 1);
    uint32_t rest = (1u << shift) - 1;
    if (low >> shift != high >> shift && (low & rest || ~high & rest)) {
        uint32_t cut = low & rest ? low | rest : (high & ~rest) - 1;
        term lower = spell_digits(self, code, count, low, cut);
        return term_or(self, lower, spell_digits(self, code, count, cut + 1, high));
    }
    term first = spell_digit(self, code, (int)(low >> shift), (int)(high >> shift));
    digit_code later = {code.bits, 0x80};
    return term_then(self, first, spell_digits(self, later, count - 1, low & rest, high & rest));
}

static term spell_raw(grammar *self, uint32_t low, uint32_t high) {
    static const struct {
        uint32_t low, high;
        int lead;
    } lengths[] = {
        {0, 0x7F}, {0x80, 0x7FF, 0xC0}, {0x800, 0xFFFF, 0xE0}, {0x10000, 0x10FFFF, 0xF0}};
    term ways = TERM_NEVER;
    for (int i = 0; i < (int)COUNT_OF(lengths); i++)
        ways = term_or(self, ways,
                       spell_digits(self, (digit_code){6, lengths[i].lead}, i + 1,
                                    MAX(low, lengths[i].low), MIN(high, lengths[i].high)));
    return ways;
}

static term spell_hex(grammar *self, uint32_t low, uint32_t high) {
    return term_then(self, term_string(self, "u"),
                     spell_digits(self, (digit_code){4}, 4, low, high));
}

/* What may follow a backslash. A pair of surrogates may, if any pair would do. */
static term spell_escape(grammar *self, uint32_t low, uint32_t high, text_style style) {
    static const char meant[] = "\"\\\b\f\n\r\t/", letters[] = "\"\\bfnrt/";
    term ways = spell_hex(self, low, MIN(high, 0xFFFF));
    for (size_t i = 0; meant[i]; i++)
        if ((uint32_t)meant[i] >= low && (uint32_t)meant[i] <= high &&
            (meant[i] != '/' || style == STYLE_JSON))
            ways = term_or(self, ways, term_bytes(self, &letters[i], 1));
    if (low > 0x10000 || high < LAST_CHARACTER)
        return ways;
    return term_or(self, ways,
                   TERM_JOIN(self, spell_hex(self, 0xD800, 0xDBFF), term_string(self, "\\"),
                             spell_hex(self, 0xDC00, 0xDFFF)));
}

term term_spell(grammar *self, uint32_t low, uint32_t high, text_style style) {
    static const uint32_t unescaped[][2] = {{' ', '!'}, {'#', '['}, {']', LAST_CHARACTER}};
    if (style == STYLE_RAW || style == STYLE_FREE) {
        term raw = spell_raw(self, low, high);
        term marked = term_then(self, term_byte(self, GRAMMAR_CONTROL, GRAMMAR_CONTROL), raw);
        return term_or(self, raw, style == STYLE_FREE ? marked : TERM_NEVER);
    }
    term ways = term_then(self, term_string(self, "\\"), spell_escape(self, low, high, style));
    for (size_t i = 0; i < COUNT_OF(unescaped); i++)
        ways = term_or(self, ways,
                       spell_raw(self, MAX(low, unescaped[i][0]), MIN(high, unescaped[i][1])));
    return ways;
}
