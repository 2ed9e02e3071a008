/* Matching patterns against text that is still arriving. No outcome depends on how much of the text
 * has come, other than MATCH_MORE. In a pattern, each byte stands for itself, but for:
 *
 *   (space)  any whitespace, or none
 *   ~        one line feed, or none
 *   $        a name, which is kept
 *   %        the rest of the line up to the pattern's next literal bytes, which is kept
 *   *        the same, with no `{` in it, and not kept
 *   @        what follows must match, but is not taken
 *
 * and for the groups and words of pattern.h. */
#pragma once

#include "base/buffer.h"

enum { MATCH_MAX_RUN_BYTES = 256 }; /* that any one of those matches */
enum { MATCH_MAX_REPEATS = 16 };

typedef enum match_result { MATCH_NO, MATCH_MORE, MATCH_YES } match_result;

typedef struct matcher {
    const char *text; /* whole characters of UTF-8, and a NUL after them */
    size_t size;
    size_t at;
    bool is_end; /* no more will come */
    const char *kept;
    size_t kept_size;
    bool has_ended;      /* with is_end: the model ended its turn, rather than being cut off */
    const buffer *names; /* each ends at a NUL; or NULL */
} matcher;

static inline bool match_is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

static inline bool match_is_in_word(char byte) {
    return (unsigned char)((byte | 0x20) - 'a') < 26 || (unsigned char)(byte - '0') < 10 ||
           byte == '_' || byte == '-' || byte == '.';
}

/* What it means that the text has run out. */
static inline match_result match_short(const matcher *in) {
    return in->is_end ? MATCH_NO : MATCH_MORE;
}

/* Moves past the pattern if it matches. NULL matches nothing. */
match_result match_take(matcher *in, const char *pattern);
/* The same for the first that matches, of a list that ends in NULL. */
match_result match_take_any(matcher *in, const char *const *patterns);
/* Does not move. */
match_result match_peek(const matcher *in, const char *pattern);
bool match_has_name(const buffer *names, const char *name, size_t size);
