#include "chat/harmony.h"

#include "chat/pattern.h"

enum { MAX_HEADER_BYTES = 512 };

#define CHANNEL "<|channel|>"
#define MESSAGE "<|message|>"
#define MARKER "<|start|>" OR CHANNEL OR "<|constrain|>"
#define STOP "<|end|>" OR "<|call|>" OR "<|return|>"
#define MESSAGE_END ONE("<|end|>" OR TURN_END)
#define CHANNELS "analysis" OR "commentary" OR "final"
#define PLAIN_WORDS CHANNELS OR "assistant" OR "json" OR "code"

/* A channel's name may be glued to the tool's. */
#define TOOL ONE(KNOWN "@" ONE(SOME(PLAIN_WORDS) NOT(WORD) OR NOT(WORD)) OR WORD)
#define ADDRESS(to)                                                                   \
    to ONE(ANY(PLAIN_WORDS) SOME("functions." OR "function.") TOOL OR KNOWN NOT(WORD) \
               OR NOT(ONE("assistant" OR "user" OR "all" OR CHANNELS) NOT(WORD)) WORD)

/* clang-format off */
#define START_AT_EDGE                                                                   \
    ANY(ONE(PLAIN_WORDS) " ")                                                           \
    ONE(MARKER OR MESSAGE OR STOP OR "to= " ONE("functions." OR KNOWN OR "to=")         \
        OR ONE("to= " OR "functions." MAYBE("to=")) WORD " <|")
#define START_IN_TEXT                                                                   \
    ANY("<|start|>" MAYBE("assistant") " ")                                             \
    ONE(CHANNEL ONE(CHANNELS) OR "to=functions." WORD " <|")

/* A header that lacks its end has only the parts that no text would begin with. */
#define SURE_PARTS                                                                      \
    SOME(ONE(CHANNEL " " ANY(ONE(CHANNELS) ANY("?")) OR "<|start|>" MAYBE("assistant")  \
             OR "<|constrain|>" MAYBE("json") OR "<|call|>" OR "<|return|>") " ")
/* clang-format on */

/* Notes what the part at the cursor says, and moves past it. */
static match_result take_part(matcher *in, bool has_prose, harmony_header *header) {
    match_result found = match_take(in, ADDRESS(SOME("to= " OR "to: ")));
    if (found == MATCH_NO && (found = match_take(in, "<|start|>functions.")) == MATCH_YES)
        return MATCH_YES; /* a result that the model makes up */
    if (found == MATCH_NO && !has_prose)
        found = match_take(in, SOME("functions.") MAYBE("to=") TOOL);
    if (found == MATCH_YES) {
        header->tool = in->kept;
        header->tool_size = in->kept_size;
    }
    if (found == MATCH_NO && (found = match_take(in, "analysis")) == MATCH_YES)
        header->channel = HARMONY_REASONING;
    if (found == MATCH_NO && (found = match_take(in, ONE("commentary" OR "final"))) == MATCH_YES)
        header->channel = HARMONY_TEXT;
    in->at += found == MATCH_NO;
    return found;
}

/* Moves to where the header must end. MATCH_YES if its marker or a call's arguments are there. */
static match_result find_end(matcher *in, harmony_header *header) {
    bool has_prose = false;
    for (size_t start = in->at; in->at < in->size;) {
        match_result found = match_take(in, MESSAGE);
        if (found != MATCH_NO)
            return found;
        if (in->text[in->at] == '{')
            return header->tool && !has_prose ? MATCH_YES : MATCH_NO;
        if ((found = match_peek(in, ONE(STOP))) != MATCH_NO)
            return found == MATCH_MORE ? MATCH_MORE : MATCH_NO;
        if (match_is_space(in->text[in->at]))
            found = match_peek(in, " " NOT(PLAIN_WORDS OR "to=" OR "to:" OR "function") WORD);
        has_prose |= found == MATCH_YES;
        if (found == MATCH_MORE || take_part(in, has_prose, header) == MATCH_MORE)
            return MATCH_MORE;
        if (in->at - start >= MAX_HEADER_BYTES)
            return MATCH_NO;
    }
    return match_short(in);
}

/* What follows the sure parts is the message. Unless it is the answer, one that the model goes on
 * from is a stumble, and counts as reasoning. */
static match_result take_unended(matcher *in, bool goes_on, harmony_header *header) {
    size_t start = in->at;
    match_result found = match_take(in, SURE_PARTS);
    matcher parts = {in->text, in->at, start, true};
    *header = (harmony_header){goes_on ? HARMONY_REASONING : HARMONY_UNSAID};
    for (; found == MATCH_YES && parts.at < parts.size; parts.at++)
        if (match_peek(&parts, "final") == MATCH_YES)
            header->channel = HARMONY_TEXT;
        else if (match_peek(&parts, "analysis") == MATCH_YES)
            header->channel = HARMONY_REASONING;
    return found;
}

/* Whether a header's last marker has come after the message, rather than before it. */
static match_result peek_late_end(const matcher *start, const matcher *end) {
    matcher sure = {start->text, end->at, start->at, true};
    bool has_words = match_take(&sure, SURE_PARTS) && !match_peek(&sure, MESSAGE);
    return has_words ? match_peek(end, MESSAGE_END) : MATCH_NO;
}

match_result harmony_take(matcher *in, bool at_edge, harmony_header *header) {
    *header = (harmony_header){0};
    match_result found = match_peek(in, at_edge ? START_AT_EDGE : START_IN_TEXT);
    if (found == MATCH_NO)
        return match_take(in, ONE("<|start|>" OR MESSAGE) "@" MESSAGE_END);
    matcher ahead = *in;
    if (found == MATCH_MORE || (found = find_end(&ahead, header)) == MATCH_MORE)
        return MATCH_MORE;
    match_result is_late = found && !header->tool ? peek_late_end(in, &ahead) : MATCH_NO;
    if (is_late == MATCH_MORE)
        return MATCH_MORE;
    if (found && !is_late) {
        *in = ahead;
        return MATCH_YES;
    }
    return at_edge && !header->tool
               ? take_unended(in, match_peek(&ahead, "<|end|>") == MATCH_YES, header)
               : MATCH_NO;
}
