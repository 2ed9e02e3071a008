/* API keys. Only their digests are kept. A zeroed ring is empty. */
#pragma once

#include "base/buffer.h"

enum {
    KEYS_MAX_NAME_BYTES = 64,
    KEYS_MAX_MODELS_BYTES = 4000,
    KEYS_DIGEST_DIGITS = 64,
    KEYS_DAY_SECONDS = 86400
};

typedef enum key_limit {
    LIMIT_REQUESTS_PER_MINUTE,
    LIMIT_TOKENS_PER_MINUTE,
    LIMIT_TOKENS_PER_DAY,
    LIMIT_TOKENS_PER_MONTH,
    LIMIT_MAX_CONCURRENT,
    LIMIT_COUNT,
} key_limit;

/* Zeroed, it limits nothing. */
typedef struct key_limits {
    int64_t most[LIMIT_COUNT];
    char models[KEYS_MAX_MODELS_BYTES + 1]; /* with commas between them */
} key_limits;

typedef struct key_usage {
    int64_t requests, prompt_tokens, cached_tokens, generated_tokens;
} key_usage;

/* A moment, in UTC. Days count from 1970, and a month is given by its first day. */
typedef struct key_calendar {
    int64_t second, day, month, next_month;
} key_calendar;

typedef struct api_key {
    char name[KEYS_MAX_NAME_BYTES + 1];
    unsigned char digest[32];
    size_t line; /* of the key file, or 0 */
} api_key;

typedef struct key_ring {
    api_key *keys;
    size_t count, capacity;
} key_ring;

/* Whitespace around the secret is not part of it. */
bool keys_add(key_ring *ring, const char *name, const char *secret, ingle_error *error);
/* Puts the keys in order, and refuses one that is there twice. */
bool keys_sort(key_ring *ring, ingle_error *error);
/* Of a sorted ring. */
bool keys_include(const key_ring *ring, const api_key *key);
void keys_free(key_ring *ring);

/* NULL unless the secret is a key. The time that this takes tells nothing about the keys. */
const api_key *keys_find(const key_ring *ring, const char *secret);
/* Owns the key's cached prefixes and stored responses. It depends on the secret alone, so no change
 * to the other keys can hand it on. Never 0. */
uint64_t keys_scope(const api_key *key);
/* For its usage. It is shown, so it comes from the name, and tells nothing of the secret. Never 0.
 */
uint64_t keys_id(const api_key *key);

/* SHA-256, in hexadecimal. */
bool keys_digest(const char *secret, char digest[KEYS_DIGEST_DIGITS + 1]);
/* As in "key_0123456789abcdef". */
short_string keys_format_id(uint64_t id);
key_calendar keys_calendar(int64_t seconds);
void key_usage_add(key_usage *sum, const key_usage *part);
/* Unix time as in "2026-12-31T12:00:00Z". */
short_string keys_format_time(int64_t seconds);
