#include "tokenizer/charsmap.h"

#include "base/utf8.h"

enum { UNIT_BYTES = 4, HAS_LEAF = 1 << 8, HAS_LONG_OFFSET = 1 << 9 };
#define IS_LEAF 0x80000000u

/* The size that opens the map is word 0. */
static uint32_t word_at(const charsmap *map, size_t index) {
    uint32_t word;
    memcpy(&word, map->bytes.data + index * UNIT_BYTES, sizeof word);
    return word;
}

static slice replacements(const charsmap *map) {
    size_t start = (map->unit_count + 1) * UNIT_BYTES;
    return (slice){map->bytes.data + start, map->bytes.size - start};
}

bool charsmap_check(charsmap *map, ingle_error *error) {
    size_t size = map->bytes.size;
    if (map->bytes.failed)
        return error_memory(error);
    if (!size)
        return true;
    if (size >= UNIT_BYTES && word_at(map, 0) <= size - UNIT_BYTES) {
        map->unit_count = word_at(map, 0) / UNIT_BYTES;
        slice texts = replacements(map);
        if (utf8_valid_size(texts.data, texts.size) == texts.size)
            return true;
    }
    return error_set(error, INGLE_ERROR_FORMAT, "the precompiled_charsmap is damaged");
}

bool charsmap_read(charsmap *map, const json_object *step, ingle_error *error) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    const char *text = json_get_string(step, "precompiled_charsmap");
    for (uint32_t bits = 0, count = 0; text && *text && *text != '='; text++) {
        const char *digit = strchr(digits, *text);
        if (!digit)
            return error_set(error, INGLE_ERROR_FORMAT, "the precompiled_charsmap is not base64");
        bits = bits << 6 | (uint32_t)(digit - digits);
        if ((count += 6) >= 8)
            buffer_add_byte(&map->bytes, (char)(bits >> (count -= 8)));
    }
    return charsmap_check(map, error);
}

/* One that lies outside the trie leads nowhere. */
static uint32_t unit_at(const charsmap *map, size_t place) {
    return place < map->unit_count ? word_at(map, place + 1) : UINT32_MAX;
}

static size_t offset_of(uint32_t unit) {
    return (size_t)(unit >> 10) << (unit & HAS_LONG_OFFSET ? 8 : 0);
}

const char *charsmap_find(const charsmap *map, slice text) {
    size_t place = offset_of(unit_at(map, 0));
    for (size_t at = 0; at < text.size && text.data[at]; at++) {
        uint32_t unit = unit_at(map, place ^= (uint8_t)text.data[at]);
        if ((unit & (IS_LEAF | 0xFF)) != (uint8_t)text.data[at])
            return NULL;
        place ^= offset_of(unit);
        if (!(unit & HAS_LEAF))
            continue;
        slice texts = replacements(map);
        size_t start = unit_at(map, place) & ~IS_LEAF;
        return start < texts.size && (texts.data[start] & 0xC0) != 0x80 ? texts.data + start : NULL;
    }
    return NULL;
}
