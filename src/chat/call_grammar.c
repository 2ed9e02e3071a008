#include "chat/call_grammar.h"

#include "base/memory.h"
#include "chat/literal.h"
#include "grammar/regex.h"

#include <string.h>

#define CONTROL_CHARACTER "[\\x00-\\x08\\x0b\\x0c\\x0e-\\x1f]"
#define SPACES "[ \\t\\r\\n]*"

/* ---- Patterns -------------------------------------------------------------------------------- */

static const automaton *compile(reply_builder *self, buffer *expression) {
    if (expression->failed)
        (void)grammar_arena_fail(&self->rules->memory, INGLE_ERROR_MEMORY, "out of memory");
    const automaton *made =
        grammar_pattern(self->rules, buffer_string(expression), expression->size);
    buffer_free(expression);
    return made;
}

static const automaton *compile_opposite(reply_builder *self, buffer *expression) {
    grammar_arena *memory = &self->rules->memory;
    return grammar_without(self->rules, automaton_anything(memory), compile(self, expression));
}

static void add_literal_part(buffer *expression, const char *pattern) {
    pattern += strspn(pattern, " ~");
    regex_add_literal(expression, pattern, strlen(pattern));
}

const automaton *call_grammar_avoiding(reply_builder *self, const char *pattern) {
    buffer expression = {0};
    add_literal_part(&expression, pattern);
    return compile_opposite(self, &expression);
}

/* Matches where the pattern may, going by what comes before its first name or filler. */
static void add_beginning(buffer *expression, const char *pattern) {
    buffer_add_string(expression, "|^" SPACES);
    for (; *pattern && !strchr("$%*", *pattern); pattern++)
        if (*pattern == ' ' || *pattern == '~')
            buffer_add_string(expression, SPACES);
        else if (*pattern != '@')
            regex_add_literal(expression, pattern, 1);
}

static void add_beginnings(buffer *expression, const char *const *patterns) {
    for (; *patterns; patterns++)
        add_beginning(expression, *patterns);
}

const automaton *call_grammar_unmarked(reply_builder *self, const reasoning_syntax *tags,
                                       bool reads_calls) {
    const call_syntax *calls = self->model->syntax.calls;
    buffer expression = {0};
    buffer_add_string(&expression, "(?!)");
    if (tags) {
        add_beginnings(&expression, (const char *[]){tags->open, tags->close, NULL});
        add_beginnings(&expression, tags->headers);
    }
    if (reads_calls)
        add_beginnings(&expression, calls->leads);
    for (size_t i = 0; reads_calls && calls->forms[i].head; i++)
        if (calls->forms[i].place != CALL_NEXT)
            add_beginning(&expression, calls->forms[i].head);
    return compile_opposite(self, &expression);
}

/* What must come before the text, if it begins with a token of its own. An end token is no part of
 * a reply. */
static term token_mark(const reply_builder *self, const char *text) {
    const tokenizer *vocabulary = self->model->vocabulary;
    const char *end = *text == '<' ? strchr(text, '>') : *text == '[' ? strchr(text, ']') : NULL;
    int32_t token = end ? tokenizer_find(vocabulary, text, (size_t)(end + 1 - text)) : -1;
    for (size_t i = 0; token >= 0 && i < self->model->ends->count; i++)
        if (self->model->ends->ids[i] == token)
            return TERM_NEVER;
    return token >= 0 && tokenizer_is_special(vocabulary, token)
               ? term_byte(self->rules, GRAMMAR_CONTROL, GRAMMAR_CONTROL)
               : TERM_EMPTY;
}

static term build_piece(reply_builder *self, const char *at, const char *filler) {
    grammar *rules = self->rules;
    if (*at == '*')
        return term_text(rules, grammar_pattern(rules, filler, strlen(filler)), STYLE_FREE, 0,
                         UNBOUNDED);
    if (*at == ' ' || *at == '~')
        return *at == ' ' ? self->gap : term_string(rules, "\n");
    return term_then(rules, token_mark(self, at), term_bytes(rules, at, 1));
}

/* Stops at a name, and at what the pattern only looks at. */
term call_grammar_pattern(reply_builder *self, const char *pattern, const char *filler) {
    term rest = TERM_EMPTY;
    for (size_t at = pattern ? strcspn(pattern, "$%@") : 0; at-- > 0;)
        rest = term_then(self->rules, build_piece(self, pattern + at, filler), rest);
    return rest;
}

static term after_name(reply_builder *self, const char *pattern, const char *filler) {
    return call_grammar_pattern(self, strpbrk(pattern, "$%") + 1, filler);
}

static term any_pattern(reply_builder *self, const char *const *patterns) {
    term ways = TERM_NEVER;
    for (; *patterns; patterns++)
        ways = term_or(self->rules, ways, call_grammar_pattern(self, *patterns, ""));
    return ways;
}

/* ---- Arguments ------------------------------------------------------------------------------- */

static notation_kind notation_of(call_body body) {
    return body == BODY_KEYWORDS ? NOTATION_PYTHON
           : body == BODY_GEMMA  ? NOTATION_GEMMA
           : body == BODY_TAGS   ? NOTATION_TAGS
                                 : NOTATION_JSON;
}

static void add_value_ends(const call_syntax *calls, buffer *expression) {
    const char *ends[] = {calls->tags.value_end, calls->tags.next_key, calls->tags.last};
    for (size_t i = 0; i < COUNT_OF(ends) && ends[i]; i++) {
        buffer_add_string(expression, i ? "|" : "");
        add_literal_part(expression, ends[i]);
    }
}

/* With no `quote`, it lies between tags. */
static const automaton *raw_text(reply_builder *self, const char *quote, unsigned other_types) {
    static const struct {
        unsigned types;
        const char *look;
    } looks[] = {{TYPE_NULL, "(null|None)" SPACES "$"},
                 {TYPE_BOOLEAN, "([tT]rue|[fF]alse)" SPACES "$"},
                 {TYPE_INTEGER | TYPE_FRACTION, "-?\\d[\\d.eE+-]*" SPACES "$"},
                 {TYPE_ARRAY, "[\\[(]"},
                 {TYPE_OBJECT, "\\{"}};
    buffer expression = {0};
    buffer_add_string(&expression, CONTROL_CHARACTER "|");
    if (quote)
        add_literal_part(&expression, quote);
    else
        add_value_ends(self->model->syntax.calls, &expression);
    for (size_t i = 0; i < COUNT_OF(looks); i++)
        if (looks[i].types & other_types)
            buffer_add_format(&expression, "|^" SPACES "%s", looks[i].look);
    return compile_opposite(self, &expression);
}

/* Keeps clear of all that typing_add_text might take for another type. */
static const automaton *bare_text(void *user, const char *key, unsigned *written) {
    static const unsigned pairs[][2] = {
        {TYPE_NULL, VALUE_NULL},       {TYPE_BOOLEAN, VALUE_BOOLEAN},
        {TYPE_INTEGER, VALUE_INTEGER}, {TYPE_FRACTION, VALUE_FRACTION},
        {TYPE_ARRAY, VALUE_ARRAY},     {TYPE_OBJECT, VALUE_OBJECT}};
    reply_builder *self = user;
    unsigned types = typing_allowed(self->function, key ? key : "");
    for (size_t i = 0; types & TYPE_STRING && i < COUNT_OF(pairs); i++)
        *written &= types & pairs[i][0] ? ~0u : ~pairs[i][1];
    if (!self->bare_texts[types])
        self->bare_texts[types] = raw_text(self, NULL, types & TYPE_STRING ? types : ~0u);
    return self->bare_texts[types];
}

static schema_notation describe_notation(reply_builder *self, notation_kind kind) {
    const call_syntax *calls = self->model->syntax.calls;
    schema_notation notation = {kind, .bare_text = bare_text, self};
    if (kind == NOTATION_GEMMA) {
        notation.quote = call_grammar_pattern(self, LITERAL_GEMMA_QUOTE, "");
        notation.texts = raw_text(self, LITERAL_GEMMA_QUOTE, 0);
    } else if (kind == NOTATION_TAGS) {
        buffer ends = {0};
        add_value_ends(calls, &ends);
        notation.before_key = call_grammar_pattern(self, calls->tags.key, "");
        notation.after_key = after_name(self, calls->tags.key, "");
        notation.after_value = call_grammar_pattern(self, calls->tags.value_end, "");
        notation.end = call_grammar_pattern(self, calls->tags.end, "");
        notation.next_key = call_grammar_pattern(self, calls->tags.next_key, "");
        notation.last =
            calls->tags.last ? call_grammar_pattern(self, calls->tags.last, "") : TERM_NEVER;
        notation.texts = compile_opposite(self, &ends);
    }
    return notation;
}

static bool is_writable(const char *name) {
    matcher in = {name, strlen(name), .is_end = true};
    return match_take(&in, "$") == MATCH_YES && in.at == in.size &&
           in.size <= MATCH_MAX_RUN_BYTES / 2 && !strpbrk(name, ":\\");
}

static term compile_text(reply_builder *self, const char *text, const schema_notation *notation) {
    json_object *schema = NULL;
    term whole = TERM_NEVER;
    if (grammar_arena_is_sound(&self->rules->memory) &&
        json_parse(text, strlen(text), JSON_STRICT, &schema, &self->rules->memory.fault))
        whole = schema_compile(self->rules, schema, notation, (schema_options){true});
    json_object_put(schema);
    return whole;
}

static term build_arguments(reply_builder *self, notation_kind kind, tool_binding binding) {
    grammar *rules = self->rules;
    schema_notation notation = describe_notation(self, kind);
    json_object *schema = json_get(self->function, "parameters");
    /* This comes first, so that it is there when schemas have used up the allowance. */
    if (binding != BINDING_STRICT && !self->any_arguments[kind]) {
        const json_object *function = self->function;
        self->function = NULL;
        self->any_arguments[kind] = compile_text(self, "{}", &notation);
        self->function = function;
    }
    if (binding == BINDING_NONE || !grammar_arena_is_sound(&rules->memory))
        return self->any_arguments[kind];
    term whole = schema ? schema_compile(rules, schema, &notation,
                                         (schema_options){true, binding == BINDING_LENIENT})
                        : compile_text(self, "{\"properties\": {}}", &notation);
    if (binding == BINDING_STRICT || rules->terms.items[whole].is_live)
        return whole;
    grammar_arena_forgive(&rules->memory);
    return self->any_arguments[kind];
}

void call_grammar_add_tool(reply_builder *self, json_object *function, tool_binding binding) {
    grammar_arena *memory = &self->rules->memory;
    tool_terms tool = {json_get_string(function, "name")};
    if (!grammar_arena_is_sound(memory))
        return;
    if (!is_writable(tool.name))
        (void)grammar_arena_fail(
            memory, INGLE_ERROR_ARGUMENT,
            "a call cannot be made to this name; keep to letters, digits, _ and -");
    self->function = function;
    for (const call_form *form = self->model->syntax.calls->forms; form->head; form++) {
        notation_kind kind = notation_of(form->body);
        if (!tool.arguments[kind])
            tool.arguments[kind] = build_arguments(self, kind, binding);
    }
    if (!grammar_arena_is_sound(memory) || !LIST_ADD(memory, self->tools, tool))
        (void)(error_prefix(&memory->fault, "%.128s",
                            is_writable(tool.name) ? tool.name : "a name") ||
               error_within(&memory->fault, "tools"));
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static term envelope_key(grammar *rules, const char *key) {
    return TERM_JOIN(rules, schema_space(rules), term_string(rules, key),
                     term_maybe(rules, term_string(rules, " ")));
}

static term build_form(reply_builder *self, const call_form *form) {
    grammar *rules = self->rules;
    const char *prefix = self->model->syntax.calls->name_prefix;
    term before = term_string(rules, prefix ? prefix : ""), between, after = TERM_EMPTY;
    if (form->body == BODY_ENVELOPE) {
        term type =
            term_then(rules, envelope_key(rules, "\"type\":"), term_string(rules, "\"function\","));
        before = TERM_JOIN(rules, term_string(rules, "{"), term_maybe(rules, type),
                           envelope_key(rules, "\"name\":"), term_string(rules, "\""));
        between = term_then(rules, term_string(rules, "\","),
                            term_or(rules, envelope_key(rules, "\"arguments\":"),
                                    envelope_key(rules, "\"parameters\":")));
        after = term_then(rules, schema_space(rules), term_string(rules, "}"));
    } else {
        between = term_then(rules, after_name(self, form->head, form->filler),
                            form->body == BODY_JSON ? self->gap : TERM_EMPTY);
    }
    term tools = TERM_NEVER;
    for (size_t i = 0; i < self->tools.count; i++) {
        const tool_terms *tool = &self->tools.items[i];
        tools = term_or(rules, tools,
                        TERM_JOIN(rules, term_string(rules, tool->name), between,
                                  tool->arguments[notation_of(form->body)]));
    }
    return TERM_JOIN(rules, call_grammar_pattern(self, form->head, ""), before, tools, after,
                     call_grammar_pattern(self, form->tail, ""));
}

static term build_forms(reply_builder *self, bool after_call) {
    term ways = TERM_NEVER;
    for (const call_form *form = self->model->syntax.calls->forms; form->head; form++)
        if (after_call || form->place != CALL_NEXT)
            ways = term_or(self->rules, ways, build_form(self, form));
    return ways;
}

term call_grammar_calls(reply_builder *self, bool only_one) {
    grammar *rules = self->rules;
    const call_syntax *calls = self->model->syntax.calls;
    term closing =
        term_repeat(rules, term_then(rules, self->gap, any_pattern(self, calls->closers)), 0, 2);
    term next = TERM_JOIN(rules, self->gap, build_forms(self, true), closing);
    return TERM_JOIN(rules, term_maybe(rules, any_pattern(self, calls->leads)),
                     build_forms(self, false), closing,
                     term_repeat(rules, next, 0, only_one ? 0 : UNBOUNDED));
}

/* ---- Calls that the model is free to make ---------------------------------------------------- */

static void add_names(const reply_builder *self, buffer *expression) {
    const char *prefix = self->model->syntax.calls->name_prefix;
    buffer_add_byte(expression, '(');
    add_literal_part(expression, prefix ? prefix : "");
    for (size_t i = 0; i < self->tools.count; i++) {
        buffer_add_string(expression, i ? "|" : ")?(");
        add_literal_part(expression, self->tools.items[i].name);
    }
    buffer_add_byte(expression, ')');
}

/* Matches once a call in this form is known to be to one of the tools. So that this is known before
 * its arguments begin, it also matches a marked envelope that does not begin with the name. */
static void add_opening(const reply_builder *self, const call_form *form, buffer *expression) {
    const char *at = form->head;
    for (; *at && *at != '*'; at++) {
        if (*at == '$' || *at == '%')
            add_names(self, expression);
        else if (*at == ' ')
            buffer_add_string(expression, SPACES);
        else if (*at != '@')
            regex_add_literal(expression, at, 1);
    }
    if (*at && at[-1] == '$')
        buffer_add_string(expression, "[ <]");
    if (form->body != BODY_ENVELOPE)
        return;
    buffer_add_string(expression, SPACES "(\"type\"" SPACES ":" SPACES "\"function\"" SPACES
                                         "," SPACES ")?\"(name\"" SPACES ":" SPACES "\"");
    add_names(self, expression);
    buffer_add_string(expression,
                      form->place == CALL_ANYWHERE ? "|arguments|parameters|id)\"" : ")\"");
}

/* The text and a call are followed side by side, until the text would hold a call's opening. */
term call_grammar_text_with_calls(reply_builder *self) {
    grammar *rules = self->rules;
    buffer openings = {0};
    for (const call_form *form = self->model->syntax.calls->forms; form->head; form++) {
        buffer_add_string(&openings, openings.size ? "|" : "");
        add_opening(self, form, &openings);
    }
    term text = term_text(rules, compile_opposite(self, &openings), STYLE_FREE, 0, UNBOUNDED);
    return term_then(
        rules, text,
        term_repeat(rules, term_then(rules, build_forms(self, true), text), 0, UNBOUNDED));
}
