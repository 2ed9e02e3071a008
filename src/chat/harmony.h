/* Reads the header of a gpt-oss message, whose parts models drop, repeat and put in any order. */
#pragma once

#include "chat/match.h"

typedef enum harmony_channel { HARMONY_UNSAID, HARMONY_REASONING, HARMONY_TEXT } harmony_channel;

typedef struct harmony_header {
    harmony_channel channel;
    const char *tool; /* in the matcher's text, or NULL if the message is no call */
    size_t tool_size;
} harmony_header;

/* The matcher's names are the tools'. `at_edge`: a header is due here, so less will pass for one.
 */
match_result harmony_take(matcher *in, bool at_edge, harmony_header *header);
