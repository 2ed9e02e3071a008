#include "chat/match.h"

#include "base/memory.h"

#include <string.h>

#define WILDCARDS " ~$%*@"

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

static match_result take_until(matcher *in, const char *end) {
    for (size_t start = in->at; in->at - start <= MATCH_MAX_RUN_BYTES; in->at++) {
        matcher ahead = *in;
        match_result found = take_bytes(&ahead, end, strcspn(end, WILDCARDS));
        if (found != MATCH_NO || (unsigned char)in->text[in->at] < ' ')
            return found;
    }
    return MATCH_NO;
}

static bool is_line_feed(char byte) {
    return byte == '\n';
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
        return take_until(in, pattern + 1);
    case '%':
        found = take_until(in, pattern + 1);
        break;
    case '$':
        found = take_run(in, is_in_name, MATCH_MAX_RUN_BYTES + 1);
        break;
    default:
        return take_bytes(in, pattern, 1);
    }
    in->kept = in->text + start;
    in->kept_size = in->at - start;
    bool fits = in->kept_size > 0 && in->kept_size <= MATCH_MAX_RUN_BYTES;
    return found == MATCH_YES && !fits ? MATCH_NO : found;
}

match_result match_take(matcher *in, const char *pattern) {
    matcher ahead = *in;
    match_result found = pattern ? MATCH_YES : MATCH_NO;
    for (; found == MATCH_YES && *pattern && *pattern != '@'; pattern++)
        found = take_one(&ahead, pattern);
    if (found == MATCH_YES && *pattern == '@')
        found = match_peek(&ahead, pattern + 1);
    if (found == MATCH_YES)
        *in = ahead;
    return found;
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
