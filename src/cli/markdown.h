/* Shows streamed Markdown on a screen. A mark gives way to its style only once its partner has
 * come, so the asterisks of "2 * 3", "*.c" and "x^*" stay. Without styles, every mark stays. Pipes
 * and files get everything unchanged. */
#pragma once

#include "cli/wrap.h"

/* Set the first three fields, of which `out` needs only its stream, and zero the rest. */
typedef struct markdown {
    wrapper out;
    console_style style; /* of all the text */
    bool is_literal;     /* it is no Markdown, and no prose */
    buffer pending;      /* what cannot be shown until more has come */
    bool in_line;        /* past the marks that open it */
    bool is_code;        /* this line */
    console_style line_style;
    char before; /* the last byte that was taken from this line, or 0 */
    char fence;  /* the mark that opened a block of code, or 0 */
    size_t fence_size;
} markdown;

/* Takes whole characters. */
void markdown_add(markdown *self, const char *text, size_t size);
/* Shows what is held, and frees it. Any later text is taken to start a line. */
void markdown_finish(markdown *self);
