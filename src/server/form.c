#include "server/form.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { MAX_BOUNDARY_BYTES = 200 }; /* the standard allows 70 */

typedef struct span {
    const char *at, *end;
} span;

static size_t size_of(span text) {
    return (size_t)(text.end - text.at);
}

static bool skip(span *text, const char *word) {
    size_t size = strlen(word);
    bool is_there = size_of(*text) >= size && strncasecmp(text->at, word, size) == 0;
    text->at += is_there ? size : 0;
    return is_there;
}

static void skip_blanks(span *text) {
    while (skip(text, " ") || skip(text, "\t"))
        ;
}

static span take_value(span *text) {
    bool is_quoted = skip(text, "\"");
    span value = {text->at, text->at};
    while (value.end < text->end && (is_quoted ? *value.end != '"' : !strchr("; \t", *value.end)))
        value.end += is_quoted && *value.end == '\\' && value.end + 1 < text->end ? 2 : 1;
    text->at = value.end;
    return value;
}

/* In a header's value, such as `form-data; name="file"`. Empty if it has none. */
static span find_parameter(span text, const char *name) {
    while (text.at < text.end && (text.at = memchr(text.at, ';', size_of(text)))) {
        text.at++;
        skip_blanks(&text);
        bool is_meant = skip(&text, name) && skip(&text, "=");
        while (!is_meant && text.at < text.end && *text.at != ';' && *text.at++ != '=')
            ;
        span value = take_value(&text);
        if (is_meant)
            return value;
    }
    return (span){text.end, text.end};
}

static bool malformed(failure *problem, const char *cause) {
    return failure_set(problem, 400, "invalid_form", "the form cannot be read, as %s", cause);
}

static bool read_part(span part, form_field *field, failure *problem) {
    const char *blank = memmem(part.at, MIN(size_of(part), FORM_MAX_HEAD_BYTES), "\r\n\r\n", 4);
    if (!blank)
        return malformed(problem, "a part's headers do not end in an empty line within 16 KiB");
    *field = (form_field){.value = blank + 4, .size = (size_t)(part.end - blank) - 4};
    for (span line = {part.at, part.at}; line.end < blank;) {
        line.at = line.end + 2;
        line.end = memmem(line.at, (size_t)(blank + 2 - line.at), "\r\n", 2);
        if (skip(&line, "Content-Disposition:")) {
            span name = find_parameter(line, "name");
            field->name = name.at;
            field->name_size = size_of(name);
        }
    }
    return field->name_size || malformed(problem, "a part has no name");
}

bool form_parse(const char *content_type, const char *body, size_t size, form *result,
                failure *problem) {
    span type = {content_type, content_type + strlen(content_type)}, rest = {body, body + size};
    result->count = 0;
    if (!skip(&type, "multipart/form-data"))
        return failure_set(
            problem, 400, "invalid_form",
            "the body must be multipart/form-data, as curl sends with -F file=@NAME");
    span boundary = find_parameter(type, "boundary");
    if (!size_of(boundary) || size_of(boundary) > MAX_BOUNDARY_BYTES)
        return malformed(problem,
                         "its Content-Type has no boundary; let the client set that header");
    char delimiter[MAX_BOUNDARY_BYTES + 5];
    size_t length = (size_t)snprintf(delimiter, sizeof delimiter, "\r\n--%.*s",
                                     (int)size_of(boundary), boundary.at);
    const char *next = memmem(body, size, delimiter + 2, length - 2);
    if (!next)
        return malformed(problem, "its boundary is nowhere in it");
    for (rest.at = next + length - 2; !skip(&rest, "--"); rest.at = next + length) {
        skip_blanks(&rest);
        if (!(next = memmem(rest.at, size_of(rest), delimiter, length)))
            return malformed(problem, "it ends before its last boundary, or its lines lack CRLF");
        if (size_of(rest) < 2 || memcmp(rest.at, "\r\n", 2) != 0)
            return malformed(problem, "a boundary is not on a line of its own");
        if (result->count == FORM_MAX_FIELDS)
            return failure_set(problem, 400, "invalid_form",
                               "the form is over the limit of %d fields", FORM_MAX_FIELDS);
        if (!read_part((span){rest.at, next}, &result->fields[result->count++], problem))
            return false;
    }
    return true;
}

const form_field *form_next(const form *self, const char *name, const form_field *last) {
    size_t size = strlen(name);
    for (const form_field *each = last ? last + 1 : self->fields; each < self->fields + self->count;
         each++)
        if ((each->name_size == size ||
             (each->name_size == size + 2 && memcmp(each->name + size, "[]", 2) == 0)) &&
            memcmp(each->name, name, size) == 0)
            return each;
    return NULL;
}
