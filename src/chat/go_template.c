#include "chat/go_template.h"

#include "base/memory.h"

#include <string.h>

#define BLANKS " \t\r\n"

enum { MAX_WORDS = 5 };

typedef struct translator {
    buffer *jinja;
    int depth; /* of conditions */
    bool has_prompt;
    bool has_response; /* the last exchange ends there */
} translator;

typedef struct word {
    const char *text;
    size_t size;
} word;

static bool is(word one, const char *text) {
    return one.size == strlen(text) && memcmp(one.text, text, one.size) == 0;
}

/* NULL unless the word is one of the three fields. */
static const char *field_of(word one) {
    static const char *const fields[] = {".System", ".Prompt", ".Response"};
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (is(one, fields[i]))
            return fields[i] + 1;
    return NULL;
}

static void open_output(const translator *self) {
    buffer_add_string(self->jinja, self->has_response ? "{{ '' if is_last else " : "{{ ");
}

static void add_text(const translator *self, const char *text, size_t size) {
    if (!size)
        return;
    open_output(self);
    buffer_add_byte(self->jinja, '\'');
    for (size_t i = 0; i < size; i++)
        if (strchr("'\\\r\n", text[i]))
            buffer_add_format(self->jinja, "\\x%02x", text[i]);
        else
            buffer_add_byte(self->jinja, text[i]);
    buffer_add_string(self->jinja, "' }}");
}

/* A field, or "not", "and" or "or" with fields. */
static bool add_condition(const translator *self, const char *keyword, const word *words,
                          size_t count) {
    bool is_not = count == 2 && is(words[0], "not");
    bool is_join = count > 2 && (is(words[0], "and") || is(words[0], "or"));
    if (count != 1 && !is_not && !is_join)
        return false;
    buffer_add_format(self->jinja, "{%% %s %s", keyword, is_not ? "not " : "");
    for (size_t i = count > 1; i < count; i++) {
        if (!field_of(words[i]))
            return false;
        if (i > 1)
            buffer_add_format(self->jinja, " %.*s ", (int)words[0].size, words[0].text);
        buffer_add_string(self->jinja, field_of(words[i]));
    }
    buffer_add_string(self->jinja, " %}");
    return true;
}

static bool add_action(translator *self, const char *at, const char *end) {
    word words[MAX_WORDS];
    size_t count = 0;
    for (; (at += strspn(at, BLANKS)) < end; at += words[count++].size) {
        if (count == MAX_WORDS)
            return false;
        words[count] = (word){at, MIN(strcspn(at, BLANKS "}"), (size_t)(end - at))};
    }
    if (count == 1 && field_of(words[0])) {
        open_output(self);
        buffer_add_format(self->jinja, "%s }}", field_of(words[0]));
        self->has_prompt |= is(words[0], ".Prompt");
        self->has_response |= is(words[0], ".Response");
        return true;
    }
    if (count > 1 && is(words[0], "if")) {
        self->depth++;
        return add_condition(self, "if", words + 1, count - 1);
    }
    if (!count || !self->depth)
        return false;
    if (count > 2 && is(words[0], "else") && is(words[1], "if"))
        return add_condition(self, "elif", words + 2, count - 2);
    self->depth -= is(words[0], "end");
    buffer_add_string(self->jinja, is(words[0], "end") ? "{% endif %}" : "{% else %}");
    return count == 1 && (is(words[0], "end") || is(words[0], "else"));
}

/* A dash and a blank inside the braces take away the blanks outside. */
static bool add_exchange(translator *self, const char *at) {
    for (const char *open; (open = strstr(at, "{{"));) {
        const char *close = strstr(open, "}}"), *text_end = open;
        if (!close)
            return false;
        bool trims_before = open[2] == '-' && strchr(BLANKS, open[3]);
        bool trims_after = close[-1] == '-' && strchr(BLANKS, close[-2]);
        while (trims_before && text_end > at && strchr(BLANKS, text_end[-1]))
            text_end--;
        add_text(self, at, (size_t)(text_end - at));
        if (!add_action(self, open + 2 + trims_before, close - trims_after))
            return false;
        at = close + 2 + (trims_after ? strspn(close + 2, BLANKS) : 0);
    }
    add_text(self, at, strlen(at));
    if (!self->has_response)
        buffer_add_string(self->jinja, "{{ Response }}");
    return self->has_prompt && !self->depth;
}

bool go_template_translate(const char *source, buffer *jinja) {
    size_t start = jinja->size;
    buffer_add_string(jinja, "{% macro exchange(System, Prompt, Response, is_last) %}");
    if (!add_exchange(&(translator){jinja}, source)) {
        buffer_truncate(jinja, start);
        return false;
    }
    buffer_add_string(
        jinja,
        "{% endmacro %}"
        "{% set system = messages[0].content + '' if messages[0].role == 'system' else none %}"
        "{% for m in messages[0 if system is none else 1:] %}"
        "{{ raise_exception('The user and the model must take turns')"
        "   if m.role != loop.cycle('user', 'assistant') }}"
        "{{ exchange((loop.first and system) or '', m.content + '',"
        "            '' if loop.last else loop.nextitem.content + '', loop.last)"
        "   if m.role == 'user' }}"
        "{% endfor %}");
    return true;
}
