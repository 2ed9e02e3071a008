#include "server/keys.h"

#include "base/file.h"
#include "base/memory.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

static const char spaces[] = " \t\r\n";

static const api_key *find_digest(const key_ring *ring, const api_key *wanted) {
    size_t found = 0;
    for (size_t i = 0; i < ring->count; i++) {
        size_t matches =
            !CRYPTO_memcmp(ring->keys[i].digest, wanted->digest, sizeof wanted->digest);
        found |= -matches & (i + 1);
    }
    return found ? &ring->keys[found - 1] : NULL;
}

const api_key *keys_find(const key_ring *ring, const char *secret) {
    api_key wanted;
    bool ok = SHA256((const unsigned char *)secret, strlen(secret), wanted.digest);
    return ok ? find_digest(ring, &wanted) : NULL;
}

bool keys_add(key_ring *ring, const char *name, const char *secret, ingle_error *error) {
    secret += strspn(secret, spaces);
    size_t size = 0;
    while (secret[size] > ' ' && secret[size] <= '~')
        size++;
    if (size == 0 || secret[size + strspn(secret + size, spaces)])
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "an API key must be one word of printable ASCII, to fit in a header");
    api_key key = {0};
    if (snprintf(key.name, sizeof key.name, "%s", name) > KEYS_MAX_NAME_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "a key's name is limited to %d bytes",
                         KEYS_MAX_NAME_BYTES);
    if (!SHA256((const unsigned char *)secret, size, key.digest))
        return error_memory(error);
    const api_key *same = find_digest(ring, &key);
    if (same)
        return error_set(error, INGLE_ERROR_ARGUMENT, "the key is the same as that of '%s'",
                         same->name);
    if (!MEM_GROW(ring->keys, ring->capacity, ring->count + 1))
        return error_memory(error);
    ring->keys[ring->count++] = key;
    return true;
}

static bool read_line(key_ring *ring, char *line, size_t number, ingle_error *error) {
    char *rest, *first = strtok_r(line, spaces, &rest);
    if (!first || *first == '#')
        return true;
    const char *second = strtok_r(NULL, spaces, &rest);
    if (second && (*second == '#' || strtok_r(NULL, spaces, &rest)))
        return error_set(error, INGLE_ERROR_FORMAT,
                         "write a name, a space and a key, and put comments on lines of their own");
    char unnamed[32];
    snprintf(unnamed, sizeof unnamed, "line-%zu", number);
    return keys_add(ring, second ? first : unnamed, second ? second : first, error);
}

bool keys_read_file(key_ring *ring, const char *path, ingle_error *error) {
    buffer text = {0};
    size_t before = ring->count, number = 1;
    bool ok = file_read_text(path, KEYS_MAX_FILE_BYTES, &text, error) &&
              (strlen(buffer_string(&text)) == text.size ||
               error_set(error, INGLE_ERROR_FORMAT, "%s holds NUL bytes; save it as UTF-8", path));
    for (char *rest = text.data; ok && rest; number++)
        ok = read_line(ring, strsep(&rest, "\n"), number, error) ||
             error_prefix(error, "%s, line %zu", path, number);
    buffer_free(&text);
    return ok && (ring->count > before ||
                  error_set(error, INGLE_ERROR_FORMAT, "%s holds no key; write one a line", path));
}

void keys_free(key_ring *ring) {
    free(ring->keys);
    *ring = (key_ring){0};
}
