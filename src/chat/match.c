#include "chat/match.h"

#include "base/memory.h"

#include <string.h>

#define WILDCARDS " ~$%*@\1\2\3\4\5\6\7\16\17\20"

/* The bytes that the macros of pattern.h stand for. */
enum { ONE = 1, MAYBE, SOME, ANY, NOT, OR, GROUP_END, WORD = 016, KNOWN, TURN_END };

static bool is_in_name(char byte) {
    return (unsigned char)byte > ' ' && !strchr("<>[](){}\"'`,=", byte);
}

static match_result take_bytes(matcher *in, const char *bytes, size_t size) {
    size_t have = MIN(size, in->size - in->at);
    if (memcmp(in->text + in->at, bytes, have) != 0)
        return MATCH_NO;
    if (have < size)
        return match_short(in);
    in->at += size;
    return MATCH_YES;
}

static match_result take_run(matcher *in, bool (*belongs)(char), size_t most) {
    size_t start = in->at;
    while (in->at - start < most && in->at < in->size && belongs(in->text[in->at]))
        in->at++;
    return in->at - start < most && in->at == in->size && !in->is_end ? MATCH_MORE : MATCH_YES;
}

static match_result take_until(matcher *in, const char *end, char barred) {
    for (size_t start = in->at; in->at - start <= MATCH_MAX_RUN_BYTES; in->at++) {
        matcher ahead = *in;
        match_result found = take_bytes(&ahead, end, strcspn(end, WILDCARDS));
        if (found != MATCH_NO || (unsigned char)in->text[in->at] < ' ' ||
            in->text[in->at] == barred)
            return found;
    }
    return MATCH_NO;
}

static bool is_line_feed(char byte) {
    return byte == '\n';
}

static match_result take_name(matcher *in) {
    size_t longest = 0;
    for (size_t at = 0, size; in->names && at < in->names->size; at += size + 1) {
        size = strlen(in->names->data + at);
        if (in->at < in->size && in->names->data[at] != in->text[in->at])
            continue;
        matcher ahead = *in;
        match_result found = take_bytes(&ahead, in->names->data + at, size);
        if (found == MATCH_MORE)
            return MATCH_MORE;
        longest = found == MATCH_YES ? MAX(longest, size) : longest;
    }
    in->at += longest;
    return MATCH_YES;
}

static match_result take_one(matcher *in, const char *pattern) {
    size_t start = in->at;
    match_result found;
    switch (*pattern) {
    case ' ':
        return take_run(in, match_is_space, MATCH_MAX_RUN_BYTES);
    case '~':
        return take_run(in, is_line_feed, 1);
    case '*':
        return take_until(in, pattern + 1, '{');
    case '%':
        found = take_until(in, pattern + 1, 0);
        break;
    case '$':
        found = take_run(in, is_in_name, MATCH_MAX_RUN_BYTES + 1);
        break;
    case WORD:
        found = take_run(in, match_is_in_word, MATCH_MAX_RUN_BYTES + 1);
        break;
    case KNOWN:
        found = take_name(in);
        break;
    case TURN_END:
        return in->at < in->size             ? MATCH_NO
               : in->is_end && in->has_ended ? MATCH_YES
                                             : match_short(in);
    default:
        return take_bytes(in, pattern, 1);
    }
    in->kept = in->text + start;
    in->kept_size = in->at - start;
    bool fits = in->kept_size > 0 && in->kept_size <= MATCH_MAX_RUN_BYTES;
    return found == MATCH_YES && !fits ? MATCH_NO : found;
}

/* ---- Groups ---------------------------------------------------------------------------------- */

static bool is_group(char byte) {
    return byte >= ONE && byte <= NOT;
}

static bool ends_way(char byte) {
    return !byte || byte == OR || byte == GROUP_END;
}

static const char *next_part(const char *pattern) {
    int depth = 0;
    do
        depth += is_group(*pattern) - (*pattern == GROUP_END);
    while (*++pattern && depth);
    return pattern;
}

static match_result take_way(matcher *in, const char *pattern);

static match_result take_first_way(matcher *in, const char *group) {
    for (;;) {
        match_result found = take_way(in, ++group);
        if (found != MATCH_NO)
            return found;
        while (!ends_way(*group))
            group = next_part(group);
        if (*group != OR)
            return MATCH_NO;
    }
}

static match_result take_group(matcher *in, const char *group) {
    int count = 0, most = *group == SOME || *group == ANY ? MATCH_MAX_REPEATS : 1;
    match_result found = MATCH_YES;
    while (count < most && (found = take_first_way(in, group)) == MATCH_YES)
        count++;
    if (found == MATCH_MORE)
        return MATCH_MORE;
    bool fits = *group == NOT ? !count : count || *group == MAYBE || *group == ANY;
    return fits ? MATCH_YES : MATCH_NO;
}

static match_result take_way(matcher *in, const char *pattern) {
    matcher ahead = *in;
    for (; !ends_way(*pattern) && *pattern != '@'; pattern = next_part(pattern)) {
        match_result found =
            is_group(*pattern) ? take_group(&ahead, pattern) : take_one(&ahead, pattern);
        if (found != MATCH_YES)
            return found;
    }
    match_result found = *pattern == '@' ? match_peek(&ahead, pattern + 1) : MATCH_YES;
    if (found == MATCH_YES)
        *in = ahead;
    return found;
}

match_result match_take(matcher *in, const char *pattern) {
    return pattern ? take_way(in, pattern) : MATCH_NO;
}

match_result match_take_any(matcher *in, const char *const *patterns) {
    match_result found = MATCH_NO;
    for (; found == MATCH_NO && *patterns; patterns++)
        found = match_take(in, *patterns);
    return found;
}

match_result match_peek(const matcher *in, const char *pattern) {
    matcher ahead = *in;
    return match_take(&ahead, pattern);
}

bool match_has_name(const buffer *names, const char *name, size_t size) {
    for (size_t at = 0, own; at < names->size; at += own + 1)
        if ((own = strlen(names->data + at)) == size && memcmp(names->data + at, name, size) == 0)
            return true;
    return false;
}
