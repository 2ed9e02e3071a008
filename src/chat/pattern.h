/* The parts of match.h's patterns that only describe garbled text. No grammar is made of them. */
#pragma once

/* Groups, whose ways OR divides. The first way that matches is taken, and no other is tried later.
 * An `@` in a way looks at the rest of that way. */
#define ONE(ways) "\1" ways "\7"
#define MAYBE(ways) "\2" ways "\7"
#define SOME(ways) "\3" ways "\7" /* up to MATCH_MAX_REPEATS times */
#define ANY(ways) "\4" ways "\7"  /* the same, or not at all */
#define NOT(ways) "\5" ways "\7"  /* takes nothing */
#define OR "\6"

#define WORD "\16"     /* letters, digits, and `_-.`; kept */
#define KNOWN "\17"    /* the longest of the matcher's names; kept */
#define TURN_END "\20" /* the model has ended its turn here */

/* What models put around a call when they have forgotten their own markers. */
#define FENCE "```" ANY("`")
#define WRAPPERS(start) \
    start ONE("tool_calls" OR "tool_call" OR "function_calls" OR "function_call" OR "tools") ">"
#define WRAPPER_OPEN FENCE MAYBE(WORD "@\n" OR WORD "@\r" OR " json") OR WRAPPERS("<")
#define WRAPPER_CLOSE FENCE OR WRAPPERS("</")
