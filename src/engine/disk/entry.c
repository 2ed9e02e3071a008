#include "engine/disk/entry.h"

#include "base/buffer.h"
#include "base/hash.h"
#include "base/memory.h"

#include <openssl/sha.h>
#include <string.h>
#include <unistd.h>

enum { VERSION = 1, LANES = 4, KEY_DIGITS = 2 * sizeof(disk_key) };

static const char digits[] = "0123456789abcdef";
static const char endings[][8] = {
    [POOL_PAGES] = ".page", [POOL_SWA_PAGES] = ".window", [POOL_STATES] = ".state"};

/* ---- Keys and names -------------------------------------------------------------------------- */

bool entry_hash(const void *bytes, size_t size, disk_key *key) {
    return SHA256(bytes, size, key->bytes) != NULL;
}

bool entry_make_keys(const disk_key *model, uint64_t scope, const int32_t *tokens,
                     const kv_spans *spans, int32_t page_size, int32_t first, int32_t end,
                     disk_key *keys) {
    buffer text = {0};
    bool ok = true;
    for (int32_t index = first; ok && index < end; index++) {
        int32_t start = index * page_size;
        buffer_truncate(&text, 0);
        buffer_add(&text, index ? &keys[index - 1] : model, sizeof *keys);
        buffer_add(&text, &scope, sizeof scope);
        buffer_add(&text, tokens + start, (size_t)page_size * sizeof *tokens);
        for (const kv_span *span = spans_from(spans, start);
             span && span->first < start + page_size; span = spans_from(spans, span->end)) {
            buffer_add(&text, (int32_t[]){span->first, span->end}, 2 * sizeof(int32_t));
            buffer_add(&text, &span->digest, sizeof span->digest);
        }
        ok = !text.failed && entry_hash(text.data, text.size, &keys[index]);
    }
    buffer_free(&text);
    return ok;
}

entry_name entry_name_of(const disk_entry *entry) {
    entry_name name;
    for (size_t i = 0; i < KEY_DIGITS; i++)
        name.text[i] = digits[entry->key.bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
    memcpy(name.text + KEY_DIGITS, endings[entry->pool], sizeof *endings);
    return name;
}

bool entry_name_is_ours(const char *name) {
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (strspn(name, digits) == KEY_DIGITS && strcmp(name + KEY_DIGITS, endings[i]) == 0)
            return true;
    return false;
}

/* ---- Contents -------------------------------------------------------------------------------- */

/* Against damage, not forgery, and much faster than a disk. Each step is a bijection, so a change
 * to any one word is certain to show. */
static uint64_t checksum(const uint8_t *bytes, size_t size) {
    uint64_t lanes[LANES] = {1, 2, 3, 4}, sum = size;
    size_t at = 0;
    for (; at + sizeof lanes <= size; at += sizeof lanes)
        for (size_t lane = 0; lane < LANES; lane++) {
            uint64_t word;
            memcpy(&word, bytes + at + lane * sizeof word, sizeof word);
            lanes[lane] = hash_add(lanes[lane], word);
        }
    for (; at < size; at++)
        sum = hash_add(sum, bytes[at]);
    for (size_t lane = 0; lane < LANES; lane++)
        sum = hash_add(sum, lanes[lane]);
    return sum;
}

entry_header entry_header_of(const disk_entry *entry, const void *bytes, size_t size) {
    return (entry_header){{'i', 'n', 'g', 'l', 'e', '-', 'k', 'v'},
                          VERSION,
                          entry->pool,
                          entry->key,
                          size,
                          checksum(bytes, size)};
}

/* The threads that come here block all signals, so nothing is interrupted. */
static bool read_whole(int file, void *bytes, size_t size) {
    for (ssize_t count; size > 0; size -= (size_t)count, bytes = (char *)bytes + count)
        if ((count = read(file, bytes, MIN(size, INT32_MAX))) <= 0)
            return false;
    return true;
}

static bool write_whole(int file, const void *bytes, size_t size) {
    for (ssize_t count; size > 0; size -= (size_t)count, bytes = (const char *)bytes + count)
        if ((count = write(file, bytes, MIN(size, INT32_MAX))) <= 0)
            return false;
    return true;
}

bool entry_read(int file, const disk_entry *entry, void *bytes, size_t size) {
    entry_header found;
    if (!read_whole(file, &found, sizeof found) || !read_whole(file, bytes, size) ||
        read(file, &(char){0}, 1) != 0)
        return false;
    entry_header wanted = entry_header_of(entry, bytes, size);
    return memcmp(&found, &wanted, sizeof found) == 0;
}

bool entry_write(int file, const disk_entry *entry, const void *bytes, size_t size) {
    entry_header header = entry_header_of(entry, bytes, size);
    return write_whole(file, &header, sizeof header) && write_whole(file, bytes, size);
}
