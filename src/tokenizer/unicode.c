#include "tokenizer/unicode.h"

#include "base/memory.h"
#include "tokenizer/unicode_tables.h"

#include <utf8proc.h>

static const code_range *find_range(const code_range *ranges, size_t count, uint32_t code) {
    if (code < ranges[0].first)
        return NULL;
    while (count > 1) {
        size_t half = count / 2;
        ranges += ranges[half].first <= code ? half : 0;
        count -= half;
    }
    return code <= ranges->last ? ranges : NULL;
}
#define FIND(table, code) find_range(table, COUNT_OF(table), code)

uint32_t unicode_previous(const char *text, size_t *at) {
    do
        --*at;
    while (((uint8_t)text[*at] & 0xC0) == 0x80);
    size_t start = *at;
    return unicode_next(text, &start);
}

size_t unicode_skip_spaces(const char *text, size_t at, size_t size) {
    for (size_t next = at; at < size && unicode_is_space(unicode_next(text, &next));)
        at = next;
    return at;
}

size_t unicode_skip_spaces_back(const char *text, size_t at, size_t floor) {
    for (size_t next = at; at > floor && unicode_is_space(unicode_previous(text, &next));)
        at = next;
    return at;
}

bool unicode_is_space(uint32_t code) {
    utf8proc_category_t category = utf8proc_category((int32_t)code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_word(uint32_t code) {
    /* The joiners, and letters in circles and squares. */
    static const code_range others[] = {{0x200C, 0x200D},
                                        {0x24B6, 0x24E9},
                                        {0x1F130, 0x1F149},
                                        {0x1F150, 0x1F169},
                                        {0x1F170, 0x1F189}};
    utf8proc_category_t category = utf8proc_category((int32_t)unicode_stand_in(code));
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || FIND(others, code);
}

bool unicode_is_numeral(uint32_t code) {
    return FIND(numerals, code);
}

bool unicode_is_punctuation(uint32_t code) {
    return FIND(punctuation, code);
}

bool unicode_is_mark(uint32_t code) {
    return FIND(marks, code);
}

bool unicode_is_accent(uint32_t code) {
    return FIND(accents, code);
}

bool unicode_is_control(uint32_t code) {
    return FIND(controls, code);
}

bool unicode_is_ideograph(uint32_t code) {
    return FIND(ideographs, code);
}

size_t unicode_grapheme_end(const char *text, size_t at, size_t size) {
    int32_t state = 0, last = (int32_t)unicode_next(text, &at);
    for (size_t next = at; at < size; at = next) {
        int32_t code = (int32_t)unicode_next(text, &next);
        if (utf8proc_grapheme_break_stateful(last, code, &state))
            break;
        last = code;
    }
    return at;
}

uint32_t unicode_lowercase(uint32_t code) {
    const code_range *range = FIND(new_capitals, code);
    return (uint32_t)(range ? (int32_t)code + range->value : utf8proc_tolower((int32_t)code));
}

uint32_t unicode_stand_in(uint32_t code) {
    const code_range *range = FIND(stand_ins, code);
    return range ? (uint32_t)range->value : code;
}

int unicode_combining_class(uint32_t code) {
    int class = utf8proc_get_property((int32_t)code)->combining_class;
    return class && !FIND(never_normalized, code) ? class : 0;
}

int unicode_decompose(uint32_t code, bool compatible, int32_t parts[UNICODE_MAX_PARTS]) {
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0);
    int count =
        (int)utf8proc_decompose_char((int32_t)code, parts, UNICODE_MAX_PARTS, options, NULL);
    if (count >= 1 && count <= UNICODE_MAX_PARTS &&
        (parts[0] == (int32_t)code || !FIND(never_normalized, code)))
        return count;
    parts[0] = (int32_t)code;
    return 1;
}

uint32_t unicode_compose(uint32_t first, uint32_t second) {
    if (second == 0x11A7) /* a vowel, which utf8proc takes for an empty final consonant */
        return 0;
    int32_t pair[] = {(int32_t)first, (int32_t)second};
    bool composed = utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) == 1;
    return composed && !FIND(never_normalized, (uint32_t)pair[0]) ? (uint32_t)pair[0] : 0;
}

/* The bytes that do not print (0-32, 127-160 and 173) take the characters from U+0100, in order. */
uint32_t unicode_from_byte(uint8_t byte) {
    if (byte <= 32)
        return 256 + byte;
    if (byte >= 127 && byte <= 160)
        return 289 + byte - 127;
    return byte == 173 ? 323 : byte;
}

int unicode_to_byte(uint32_t code) {
    uint32_t byte = code < 289 ? code % 256 : code < 323 ? code - 289 + 127 : 173;
    return unicode_from_byte((uint8_t)byte) == code ? (int)byte : -1;
}
