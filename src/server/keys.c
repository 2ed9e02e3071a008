#include "server/keys.h"

#include "base/hash.h"
#include "base/memory.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

static const char spaces[] = " \t\r\n";

const api_key *keys_find(const key_ring *ring, const char *secret) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    if (!SHA256((const unsigned char *)secret, strlen(secret), digest))
        return NULL;
    size_t found = 0;
    for (size_t i = 0; i < ring->count; i++) {
        size_t matches = !CRYPTO_memcmp(ring->keys[i].digest, digest, sizeof digest);
        found |= -matches & (i + 1);
    }
    return found ? &ring->keys[found - 1] : NULL;
}

uint64_t keys_scope(const api_key *key) {
    uint64_t scope;
    memcpy(&scope, key->digest, sizeof scope);
    return scope | 1;
}

uint64_t keys_id(const api_key *key) {
    uint64_t id = 0;
    for (const char *at = key->name; *at; at++)
        id = hash_add(id, (unsigned char)*at);
    return id | 1;
}

bool keys_digest(const char *secret, char digest[KEYS_DIGEST_DIGITS + 1]) {
    unsigned char bytes[SHA256_DIGEST_LENGTH];
    if (!SHA256((const unsigned char *)secret, strlen(secret), bytes))
        return false;
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(digest + 2 * i, 3, "%02x", bytes[i]);
    return true;
}

short_string keys_format_id(uint64_t id) {
    short_string name;
    snprintf(name.text, sizeof name.text, "key_%016llx", (unsigned long long)id);
    return name;
}

key_calendar keys_calendar(int64_t seconds) {
    struct tm date = {0};
    gmtime_r(&(time_t){seconds}, &date);
    struct tm next = {.tm_year = date.tm_year, .tm_mon = date.tm_mon + 1, .tm_mday = 1};
    int64_t day = seconds / KEYS_DAY_SECONDS;
    return (key_calendar){seconds, day, day - date.tm_mday + 1, timegm(&next) / KEYS_DAY_SECONDS};
}

void key_usage_add(key_usage *sum, const key_usage *part) {
    sum->requests += part->requests;
    sum->prompt_tokens += part->prompt_tokens;
    sum->cached_tokens += part->cached_tokens;
    sum->generated_tokens += part->generated_tokens;
}

short_string keys_format_time(int64_t seconds) {
    short_string date = {""};
    struct tm parts;
    if (gmtime_r(&(time_t){seconds}, &parts))
        strftime(date.text, sizeof date.text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return date;
}

bool keys_add(key_ring *ring, const char *name, const char *secret, ingle_error *error) {
    secret += strspn(secret, spaces);
    size_t size = 0;
    while (secret[size] > ' ' && secret[size] <= '~')
        size++;
    if (size == 0 || secret[size + strspn(secret + size, spaces)])
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "an API key must be one word of printable ASCII, with no non-breaking "
                         "space or other invisible character");
    api_key key = {0};
    if (snprintf(key.name, sizeof key.name, "%s", name) > KEYS_MAX_NAME_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "a key's name is limited to %d bytes",
                         KEYS_MAX_NAME_BYTES);
    if (!SHA256((const unsigned char *)secret, size, key.digest))
        return error_memory(error);
    if (!MEM_GROW(ring->keys, ring->capacity, ring->count + 1))
        return error_memory(error);
    ring->keys[ring->count++] = key;
    return true;
}

static int compare(const void *a, const void *b) {
    const api_key *left = a, *right = b;
    return memcmp(left->digest, right->digest, sizeof left->digest);
}

bool keys_sort(key_ring *ring, ingle_error *error) {
    if (ring->count > 0)
        qsort(ring->keys, ring->count, sizeof *ring->keys, compare);
    for (size_t i = 1; i < ring->count; i++) {
        const api_key *a = &ring->keys[i - 1], *b = &ring->keys[i];
        if (compare(a, b) == 0)
            return error_set(error, INGLE_ERROR_ARGUMENT,
                             "line %zu: the key is the same as that of '%s'", MAX(a->line, b->line),
                             (a->line < b->line ? a : b)->name);
    }
    return true;
}

bool keys_include(const key_ring *ring, const api_key *key) {
    return ring->count > 0 && bsearch(key, ring->keys, ring->count, sizeof *key, compare);
}

void keys_free(key_ring *ring) {
    free(ring->keys);
    *ring = (key_ring){0};
}
