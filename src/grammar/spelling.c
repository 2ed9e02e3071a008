/* A set of characters as bytes: in UTF-8, and as escapes. Spellings share their first bytes, so a
 * set of many ranges, such as all letters, leaves a reader only a few ways to follow. */
#include "grammar/grammar.h"

#include "base/memory.h"

/* The characters from `low` to `high` on those edges that lead where the first does. */
typedef struct character_set {
    const automaton_edge *first, *end;
    uint32_t low, high;
} character_set;

/* A number as digits of `bits` bits each. */
typedef struct digit_code {
    int bits;
    int lead; /* UTF-8's mark on the first digit */
} digit_code;

static const digit_code HEXADECIMAL = {4};

static character_set within(character_set set, uint32_t low, uint32_t high) {
    return (character_set){set.first, set.end, MAX(set.low, low), MIN(set.high, high)};
}

static bool holds(character_set set, uint32_t low, uint32_t high) {
    for (const automaton_edge *edge = set.first; edge < set.end && edge->low <= low; edge++)
        if (edge->to == set.first->to && edge->high >= high)
            return true;
    return false;
}

static term spell_digit(grammar *self, digit_code code, int low, int high) {
    if (code.bits != HEXADECIMAL.bits)
        return term_byte(self, code.lead | low, code.lead | high);
    int first = MAX(low, 10) - 10, last = high - 10;
    term letters = term_or(self, term_byte(self, 'a' + first, 'a' + last),
                           term_byte(self, 'A' + first, 'A' + last));
    return term_or(self, term_byte(self, '0' + low, '0' + MIN(high, 9)), letters);
}

/* The last `count` digits, of characters that lie from `base` on. */
static term spell_digits(grammar *self, digit_code code, int count, uint32_t base,
                         character_set set) {
    if (count == 0)
        return TERM_EMPTY;
    int shift = code.bits * (count - 1);
    term ways = TERM_NEVER;
    for (const automaton_edge *edge = set.first; edge < set.end && edge->low <= set.high; edge++) {
        uint32_t high = MIN(edge->high, set.high);
        for (uint32_t low; edge->to == set.first->to && (low = MAX(edge->low, set.low)) <= high;) {
            uint32_t digit = (low - base) >> shift, start = base + (digit << shift);
            uint32_t whole =
                low == start ? (high + 1 - start) >> shift : 0; /* digits with every ending */
            character_set endings = {edge, set.end, low, MIN(set.high, start + (1u << shift) - 1)};
            term rest =
                spell_digits(self, (digit_code){code.bits, 0x80}, count - 1, start, endings);
            uint32_t next = digit + MAX(whole, 1);
            ways =
                term_or(self, ways,
                        term_then(self, spell_digit(self, code, (int)digit, (int)next - 1), rest));
            set.low = base + (next << shift);
        }
    }
    return ways;
}

static term spell_raw(grammar *self, character_set set) {
    static const struct {
        uint32_t low, high;
        int lead;
    } lengths[] = {
        {0, 0x7F}, {0x80, 0x7FF, 0xC0}, {0x800, 0xFFFF, 0xE0}, {0x10000, 0x10FFFF, 0xF0}};
    term ways = TERM_NEVER;
    for (int i = 0; i < (int)COUNT_OF(lengths); i++)
        ways = term_or(self, ways,
                       spell_digits(self, (digit_code){6, lengths[i].lead}, i + 1, 0,
                                    within(set, lengths[i].low, lengths[i].high)));
    return ways;
}

static term spell_hex(grammar *self, character_set set) {
    return term_then(self, term_string(self, "u"),
                     spell_digits(self, HEXADECIMAL, 4, 0, within(set, 0, 0xFFFF)));
}

/* What may follow a backslash. A pair of surrogates may, if any pair would do. Visible ASCII has no
 * code: a model that strays into those spends six tokens on each character from then on. */
static term spell_escape(grammar *self, character_set set, text_style style) {
    static const char meant[] = "\"\\\b\f\n\r\t/", letters[] = "\"\\bfnrt/";
    static const automaton_edge halves[] = {{0xD800, 0xDBFF}, {0xDC00, 0xDFFF}};
    term ways = term_or(self, spell_hex(self, within(set, 0, ' ' - 1)),
                        spell_hex(self, within(set, '~' + 1, LAST_CHARACTER)));
    for (size_t i = 0; meant[i]; i++)
        if (holds(set, (uint32_t)meant[i], (uint32_t)meant[i]) &&
            (meant[i] != '/' || style == STYLE_JSON))
            ways = term_or(self, ways, term_bytes(self, &letters[i], 1));
    if (!holds(set, 0x10000, LAST_CHARACTER))
        return ways;
    return term_or(
        self, ways,
        TERM_JOIN(self, spell_hex(self, (character_set){halves, halves + 1, 0, LAST_CHARACTER}),
                  term_string(self, "\\"),
                  spell_hex(self, (character_set){halves + 1, halves + 2, 0, LAST_CHARACTER})));
}

term term_spell(grammar *self, const automaton_state *state, int32_t edge, text_style style) {
    static const uint32_t unescaped[][2] = {{' ', '!'}, {'#', '['}, {']', LAST_CHARACTER}};
    character_set set = {state->edges + edge, state->edges + state->edge_count, 0, LAST_CHARACTER};
    if (style == STYLE_RAW || style == STYLE_FREE) {
        term raw = spell_raw(self, set);
        term marked = term_then(self, term_byte(self, GRAMMAR_CONTROL, GRAMMAR_CONTROL), raw);
        return term_or(self, raw, style == STYLE_FREE ? marked : TERM_NEVER);
    }
    term ways = term_then(self, term_string(self, "\\"), spell_escape(self, set, style));
    for (size_t i = 0; i < COUNT_OF(unescaped); i++)
        ways = term_or(self, ways, spell_raw(self, within(set, unescaped[i][0], unescaped[i][1])));
    return ways;
}
