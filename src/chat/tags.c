/* A value has no quotes, so a tag in it may be its text, or may follow a closing tag that the model
 * left out. The first case leaves a closing tag over further on, and failing that the schema says
 * whether the tag can be meant. */
#include "chat/tags.h"

#include "chat/pattern.h"

#include <string.h>

/* Of tags in one value. It also bounds how many values look ahead over any byte. */
enum { MAX_OPEN_TAGS = 16 };

/* clang-format off */
#define LITERAL_START                                                                           \
    ONE("[" OR "{" OR ONE("true" OR "false" OR "null" OR "True" OR "False" OR "None") NOT(WORD) \
        OR MAYBE("-") ONE("0" OR "1" OR "2" OR "3" OR "4" OR "5" OR "6" OR "7" OR "8" OR "9"))
/* clang-format on */

/* Where a key's tags are garbled, an exact pattern could take a piece of the value for the key. */
static match_result take_key(const call_reader *call, matcher *in) {
    const call_syntax *syntax = call->syntax;
    if (call->is_exact)
        return match_take(in, syntax->tags.key);
    matcher exact = *in;
    match_result found = match_take(&exact, syntax->tags.key);
    bool is_named = found == MATCH_YES && match_has_name(in->names, exact.kept, exact.kept_size);
    matcher garbled = *in;
    match_result other = match_take(&garbled, syntax->garbled->key);
    if (found == MATCH_MORE || other == MATCH_MORE)
        return MATCH_MORE;
    if (other == MATCH_YES && (!is_named || garbled.kept_size == exact.kept_size))
        *in = garbled;
    else if (found == MATCH_YES && (is_named || !memchr(exact.kept, '<', exact.kept_size)))
        *in = exact;
    else
        return MATCH_NO;
    return MATCH_YES;
}

static bool is_same_key(const matcher *one, const matcher *other) {
    return one->kept != other->kept && one->kept_size == other->kept_size &&
           memcmp(one->kept, other->kept, one->kept_size) == 0;
}

/* Once or twice. */
static match_result take_key_tags(const call_reader *call, matcher *in) {
    matcher key = *in;
    match_result found = take_key(call, &key), is_doubled = MATCH_NO;
    matcher again = key;
    if (found == MATCH_YES && !call->is_exact &&
        (is_doubled = match_take(&again, "~")) == MATCH_YES &&
        (is_doubled = match_peek(&again, call->syntax->garbled->key_start)) == MATCH_YES)
        is_doubled = take_key(call, &again);
    if (found != MATCH_YES || is_doubled == MATCH_MORE)
        return found == MATCH_NO ? MATCH_NO : MATCH_MORE;
    *in = is_doubled && is_same_key(&key, &again) ? again : key;
    return MATCH_YES;
}

match_result tags_take_key(call_reader *call, matcher *in) {
    match_result found = take_key_tags(call, in);
    if (found != MATCH_YES)
        return found;
    buffer *json = &call->arguments.json;
    buffer_add_string(json, json->size ? ", " : "{");
    literal_quote(json, in->kept, in->kept_size);
    buffer_add_string(json, ": ");
    buffer_truncate(&call->key, 0);
    buffer_add(&call->key, in->kept, in->kept_size);
    buffer_truncate(&call->text, 0);
    call_note_key(call);
    call->value = (tagged_value){.has_lines = in->text[in->at - 1] == '\n'};
    return MATCH_YES;
}

/* ---- Where a value ends ---------------------------------------------------------------------- */

static match_result peek_key(const call_reader *call, const matcher *in) {
    matcher ahead = *in;
    return take_key(call, &ahead);
}

/* A closing tag belongs to the value unless another key or the end of the call follows it. */
static match_result take_closing(const call_reader *call, matcher *in, const char *pattern,
                                 bool is_exact) {
    matcher ahead = *in;
    match_result found = match_take(&ahead, pattern);
    if (found == MATCH_YES && (found = match_peek(&ahead, call->syntax->tags.end)) == MATCH_NO &&
        (found = peek_key(call, &ahead)) == MATCH_NO && !is_exact)
        found = match_peek(&ahead, call->syntax->garbled->end);
    if (found == MATCH_YES)
        *in = ahead;
    return found;
}

/* Closing tags that are doubled or are the wrong ones count, unless the value has opened them. */
static match_result take_any_closing(const call_reader *call, matcher *in) {
    const call_syntax *syntax = call->syntax;
    match_result found = take_closing(call, in, syntax->tags.value_end, call->is_exact);
    if (found != MATCH_NO || call->is_exact || call->value.has_opener)
        return found;
    matcher ahead = *in;
    ahead.names = &call->key;
    if ((found = match_take(&ahead, syntax->garbled->value_end)) != MATCH_YES)
        return found;
    ahead.names = in->names;
    if ((found = take_closing(call, &ahead, "", false)) == MATCH_YES)
        *in = ahead;
    return found;
}

/* The tag of a key, or the end of the call. */
static match_result peek_follower(const call_reader *call, const matcher *in, bool *is_key) {
    match_result found = match_peek(in, call->syntax->garbled->key_start);
    *is_key = found == MATCH_YES;
    return found == MATCH_NO ? match_peek(in, call->syntax->garbled->abrupt_end) : found;
}

/* Looks for the closing tag that would make a follower part of the value, and for the follower's
 * key, if it has one, to come again in this call. Goes on from where it last had to wait. */
static match_result look_ahead(call_reader *call, const matcher *in, const matcher *key) {
    tagged_value *value = &call->value;
    const char *closing = call->syntax->tags.value_end;
    for (matcher at = *in; value->open_tags < MAX_OPEN_TAGS; value->looked++) {
        if ((at.at = in->at + value->looked) == in->size)
            return match_short(in);
        if (at.text[at.at] != '<')
            continue;
        match_result closes =
            value->open_tags ? match_peek(&at, closing) : take_closing(call, &at, closing, true);
        if (closes == MATCH_MORE || (closes == MATCH_YES && !value->open_tags))
            return closes;
        bool is_key;
        match_result follows = peek_follower(call, &at, &is_key);
        match_result is_named = is_key ? take_key(call, &at) : MATCH_NO;
        if (follows == MATCH_MORE || is_named == MATCH_MORE)
            return MATCH_MORE;
        value->open_tags += is_key - (closes == MATCH_YES);
        value->has_left |= follows == MATCH_YES && !is_key;
        value->is_repeated |= is_named && key && !value->has_left && is_same_key(&at, key);
        value->looked = is_named ? at.at - in->at - 1 : value->looked;
    }
    return MATCH_NO;
}

/* A model that gives its tags lines of their own does so with this one, if it means it. */
static bool may_be_meant(const call_reader *call, const matcher *in, const matcher *key) {
    bool is_placed = !call->value.has_lines || in->text[in->at] == '\n' ||
                     in->text[in->at - 1] == '\n' || key->text[key->at - 1] == '\n';
    return is_placed && !match_has_name(&call->given, key->kept, key->kept_size) &&
           (call->is_open || match_has_name(&call->keys, key->kept, key->kept_size));
}

/* One line of text may also leave empty the line on which its closing tag belongs. */
static match_result take_unclosed_end(call_reader *call, matcher *in) {
    tagged_value *value = &call->value;
    matcher ahead = *in;
    bool is_key = false;
    match_result found = match_take(&ahead, value->has_lines && !value->has_break ? "~~" : "~");
    if (found != MATCH_YES || (found = peek_follower(call, &ahead, &is_key)) != MATCH_YES)
        return found;
    matcher key = ahead;
    match_result is_named = is_key ? take_key(call, &key) : MATCH_NO;
    if (is_named == MATCH_MORE)
        return MATCH_MORE;
    if (!value->is_unbalanced) {
        if ((found = look_ahead(call, in, is_named ? &key : NULL)) == MATCH_MORE)
            return MATCH_MORE;
        if (found == MATCH_YES)
            value->sure = value->looked - (in->text[in->at + value->looked - 1] == '\n');
        else if (value->is_repeated)
            value->sure = key.at - in->at;
        value->is_unbalanced = found == MATCH_NO;
        value->looked = 0;
    }
    if (value->sure || (is_key && !(is_named && may_be_meant(call, in, &key))))
        return MATCH_NO;
    *in = ahead;
    return MATCH_YES;
}

/* A closing tag that an opening one follows belongs to a key that cannot be read. One on a line of
 * its own may come before a value whose key was dropped. */
static match_result note_tag(call_reader *call, const matcher *in) {
    tagged_value *value = &call->value;
    const char *opening = call->syntax->garbled->value_start;
    matcher ahead = *in;
    ahead.names = &call->key;
    match_result opens = match_peek(&ahead, opening), reopens = MATCH_NO;
    match_result closes =
        value->has_opener ? MATCH_NO : match_take(&ahead, call->syntax->tags.value_end);
    if (closes == MATCH_YES && (reopens = match_take(&ahead, " ")) == MATCH_YES)
        reopens = match_peek(&ahead, opening);
    match_result is_literal = closes == MATCH_YES ? match_peek(&ahead, LITERAL_START) : MATCH_NO;
    if (opens == MATCH_MORE || closes == MATCH_MORE || reopens == MATCH_MORE ||
        is_literal == MATCH_MORE)
        return MATCH_MORE;
    if (closes == MATCH_YES && in->text[in->at] == '\n' && match_is_space(in->text[ahead.at - 1]))
        call->stray_types |= is_literal ? ~0u : TYPE_STRING;
    value->has_opener |= opens == MATCH_YES;
    value->has_stray_closer |= closes == MATCH_YES;
    value->is_unclear |= reopens == MATCH_YES;
    return MATCH_NO;
}

static match_result take_end(call_reader *call, matcher *in) {
    tagged_value *value = &call->value;
    if (in->at == in->size)
        return match_short(in);
    if (in->text[in->at] != '<' && in->text[in->at] != '\n')
        return MATCH_NO;
    match_result found = value->sure ? MATCH_NO : take_any_closing(call, in);
    if (found == MATCH_NO && call->is_exact &&
        (found = match_peek(in, call->syntax->tags.next_key)) == MATCH_NO)
        found = match_peek(in, call->syntax->tags.last);
    if (found != MATCH_NO || call->is_exact)
        return found;
    if (!value->sure && (found = take_unclosed_end(call, in)) == MATCH_YES)
        value->is_unclear |=
            value->has_stray_closer || match_peek(in, call->syntax->garbled->opener) == MATCH_YES;
    return found == MATCH_NO ? note_tag(call, in) : found;
}

match_result tags_take_value(call_reader *call, matcher *in) {
    buffer *json = &call->arguments.json;
    tagged_value *value = &call->value;
    match_result ends;
    while ((ends = take_end(call, in)) == MATCH_NO && in->at < in->size) {
        value->has_break |= in->text[in->at] == '\n';
        buffer_add_byte(&call->text, in->text[in->at++]);
        value->sure -= value->sure > 0;
        if (!value->in_quotes && !typing_is_string(call->types, call->text.size))
            continue;
        buffer_add_string(json, value->in_quotes ? "" : "\"");
        value->in_quotes = true;
        literal_escape(json, call->text.data, call->text.size);
        buffer_truncate(&call->text, 0);
    }
    if (ends != MATCH_YES || value->is_unclear)
        return ends == MATCH_MORE ? MATCH_MORE : MATCH_NO;
    call->is_unclosed |= value->has_stray_closer; /* which may be that of a key that was dropped */
    if (value->in_quotes)
        buffer_add_byte(json, '"');
    else
        typing_add_text(json, call->types, &call->text);
    return MATCH_YES;
}
