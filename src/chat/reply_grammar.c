#include "chat/call_grammar.h"

#include "base/memory.h"
#include "chat/match.h"

#include <string.h>

enum { MAX_GAP = 4, TAIL_TOKENS = 32 };

/* ---- What the request asks for --------------------------------------------------------------- */

static bool is_forced(const ingle_request_options *options) {
    return options->must_call || options->called_tool;
}

static bool has_format(const ingle_request_options *options) {
    return options->json_schema || options->regex;
}

/* NULL unless calls are read. */
static const char *tools_of(const reply_grammar_model *model, const ingle_prompt *prompt,
                            const ingle_request_options *options) {
    return prompt->is_chat && model->syntax.calls && options->max_calls ? prompt->tools_json : NULL;
}

static bool check_forcing(const reply_builder *self, const ingle_prompt *prompt,
                          const ingle_request_options *options, const json_object *tools,
                          ingle_error *error) {
    const char *field = options->called_tool ? "called_tool" : "must_call";
    if (!is_forced(options))
        return true;
    if (!prompt->is_chat || !options->max_calls || !self->model->syntax.calls)
        return error_refuse(error, field,
                            "no call would be read; it needs a conversation, a max_calls other "
                            "than 0, and a tool parser");
    if (!json_length(tools))
        return error_refuse(error, field, "there are no tools to call");
    return !options->called_tool || typing_find_function(tools, options->called_tool) ||
           error_refuse(error, field, "no tool has that name");
}

static bool is_strict(const json_object *function) {
    json_object *strict = json_get(function, "strict");
    return json_object_is_type(strict, json_type_boolean) && json_object_get_boolean(strict);
}

static tool_binding binding_at(const json_object *tools, size_t index,
                               const ingle_request_options *options) {
    if (is_strict(typing_function_at(tools, index)) ||
        is_strict(json_object_array_get_idx(tools, index)))
        return BINDING_STRICT;
    return is_forced(options) ? BINDING_LENIENT : BINDING_NONE;
}

/* Of tools with one name, the first counts, as it does when a call is read. */
static void add_tools(reply_builder *self, const ingle_request_options *options,
                      const json_object *tools) {
    numbering names = {0};
    for (size_t i = 0; i < json_length(tools); i++) {
        json_object *function = typing_function_at(tools, i);
        const char *name = json_get_string(function, "name");
        tool_binding binding = binding_at(tools, i, options);
        int32_t known = (int32_t)names.keys.count;
        if (name && numbering_add(&self->rules->memory, &names, name, strlen(name)) == known &&
            (options->called_tool ? strcmp(name, options->called_tool) == 0
                                  : binding != BINDING_NONE || has_format(options)))
            call_grammar_add_tool(self, function, binding);
    }
    numbering_free(&names);
}

/* Where a call is bare JSON, an answer that names a strict tool would be read as a call to it. */
static json_object *list_bare_names(reply_builder *self, const ingle_request_options *options,
                                    const json_object *tools) {
    json_object *names = NULL;
    bool has_bare_calls = false;
    for (size_t i = 0; tools && self->model->syntax.calls->forms[i].head; i++) {
        const call_form *form = &self->model->syntax.calls->forms[i];
        has_bare_calls |=
            form->body == BODY_ENVELOPE && form->head[strspn(form->head, " @")] == '{';
    }
    for (size_t i = 0; has_bare_calls && i < json_length(tools); i++) {
        const char *name = json_get_string(typing_function_at(tools, i), "name");
        if (name && binding_at(tools, i, options) == BINDING_STRICT &&
            !json_append(names = names ? names : json_object_new_array(),
                         json_object_new_string(name)))
            (void)grammar_arena_fail(&self->rules->memory, INGLE_ERROR_MEMORY, "out of memory");
    }
    return names;
}

static term build_json(reply_builder *self, const ingle_request_options *options,
                       const json_object *tools) {
    const char *text = options->json_schema;
    grammar_arena *memory = &self->rules->memory;
    json_object *schema = NULL, *names = list_bare_names(self, options, tools);
    term whole = TERM_NEVER;
    if (json_parse(text, strlen(text), JSON_STRICT, &schema, &memory->fault))
        whole = schema_compile(self->rules, schema, &(schema_notation){NOTATION_JSON},
                               (schema_options){.other_names = names});
    json_object_put(names);
    json_object_put(schema);
    if (!grammar_arena_is_sound(memory))
        (void)error_within(&memory->fault, "json_schema");
    return whole;
}

/* Whitespace is dropped after a marker, so there the text cannot begin with any. */
static void build_regex(reply_builder *self, const char *text, const automaton *unmarked,
                        term *at_start, term *after_marker) {
    grammar *rules = self->rules;
    grammar_arena *memory = &rules->memory;
    static const char spaced[] = "^[ \\t\\r\\n]";
    text_set texts = grammar_regex(rules, text, strlen(text), REGEX_WHOLE | REGEX_COUNTED);
    const automaton *whole = grammar_both(rules, texts.machine, unmarked);
    const automaton *trimmed =
        grammar_without(rules, whole, grammar_pattern(rules, spaced, strlen(spaced)));
    *at_start = term_text(rules, whole, STYLE_RAW, texts.min, texts.max);
    *after_marker = term_text(rules, trimmed, STYLE_RAW, texts.min, texts.max);
    if (!*at_start)
        (void)grammar_arena_fail(memory, INGLE_ERROR_ARGUMENT,
                                 "it matches no text that can be an answer");
    if (!grammar_arena_is_sound(memory))
        (void)error_within(&memory->fault, "regex");
}

/* ---- Reasoning ------------------------------------------------------------------------------- */

/* A template turns thinking off by closing the reasoning in the prompt. */
static bool ends_with_tag(const tokenizer *vocabulary, const ingle_prompt *prompt,
                          const char *tag) {
    size_t left = strlen(tag), whole = left;
    for (size_t back = 1; back <= MIN(prompt->count, TAIL_TOKENS) && left; back++) {
        size_t size;
        const char *text = tokenizer_bytes(vocabulary, prompt->tokens[prompt->count - back], &size);
        while (size-- > 0 && left)
            if ((left < whole || !match_is_space(text[size])) && text[size] != tag[--left])
                return false;
    }
    return left == 0;
}

/* The reasoning that may come before the answer. */
static term build_reasoning(reply_builder *self, const ingle_prompt *prompt,
                            const reasoning_syntax *tags) {
    grammar *rules = self->rules;
    const tokenizer *vocabulary = self->model->vocabulary;
    if (!tags)
        return TERM_NEVER;
    term rest = TERM_JOIN(
        rules, term_text(rules, call_grammar_avoiding(self, tags->close), STYLE_FREE, 0, UNBOUNDED),
        call_grammar_pattern(self, tags->close, ""), call_grammar_pattern(self, tags->resume, ""));
    if (prompt->in_reasoning)
        return rest;
    bool can_think =
        self->model->can_think || tokenizer_find(vocabulary, tags->open, strlen(tags->open)) >= 0;
    if (!can_think || ends_with_tag(vocabulary, prompt, tags->close))
        return TERM_NEVER;
    return TERM_JOIN(rules, self->gap, call_grammar_pattern(self, tags->open, ""), rest);
}

/* ---- The reply ------------------------------------------------------------------------------- */

static bool check_living(const reply_builder *self, term json, bool has_json, ingle_error *error) {
    static const char cause[] = "no value that ingle can write satisfies the schema";
    const term_entry *terms = self->rules->terms.items;
    if (has_json && !terms[json].is_live)
        return error_refuse(error, "json_schema", "%s", cause);
    for (size_t i = 0; i < self->tools.count; i++) {
        const tool_terms *tool = &self->tools.items[i];
        bool is_live = false;
        for (size_t kind = 0; kind < COUNT_OF(tool->arguments); kind++)
            is_live |= terms[tool->arguments[kind]].is_live;
        if (!is_live)
            return error_refuse(error, "tools", "%s: as arguments, %s", tool->name, cause);
    }
    return true;
}

static bool build(reply_builder *self, const ingle_prompt *prompt,
                  const ingle_request_options *options, const json_object *tools,
                  reply_grammar *roots, ingle_error *error) {
    grammar *rules = self->rules;
    const reasoning_syntax *tags = prompt->is_chat ? self->model->syntax.reasoning : NULL;
    bool is_bound = has_format(options) || is_forced(options);
    if (is_bound && prompt->continues && !prompt->in_reasoning)
        return error_set(
            error, INGLE_ERROR_UNSUPPORTED,
            "an answer that has been begun cannot be held to a schema, a pattern or a call");
    self->gap = term_repeat(
        rules, term_or(rules, term_string(rules, " "), term_string(rules, "\n")), 0, MAX_GAP);
    term json = options->json_schema && grammar_arena_is_sound(&rules->memory)
                    ? build_json(self, options, tools)
                    : TERM_NEVER;
    term at_start = term_then(rules, self->gap, json), after_marker = json;
    if (options->regex)
        build_regex(self, options->regex, call_grammar_unmarked(self, tags, tools != NULL),
                    &at_start, &after_marker);
    if (is_forced(options))
        at_start = after_marker = TERM_NEVER;
    add_tools(self, options, tools);
    term before = is_bound || self->tools.count ? build_reasoning(self, prompt, tags) : TERM_NEVER;
    if (is_bound) {
        term header =
            tags ? call_grammar_pattern(self, tags->answer, tags->answer_filler) : TERM_EMPTY;
        term calls =
            self->tools.count ? call_grammar_calls(self, options->called_tool != NULL) : TERM_NEVER;
        roots->after_cut = term_then(rules, self->gap,
                                     term_or(rules, calls, term_then(rules, header, after_marker)));
        term direct = header != TERM_EMPTY
                          ? roots->after_cut
                          : term_or(rules, term_then(rules, self->gap, calls), at_start);
        roots->start = term_or(rules, term_then(rules, before, roots->after_cut),
                               tags && prompt->in_reasoning ? TERM_NEVER : direct);
    } else if (self->tools.count) {
        /* A call counts in reasoning that is never closed, so that may end only if its calls are
         * good. */
        roots->after_cut = call_grammar_text_with_calls(self);
        roots->start = term_then(rules, term_maybe(rules, before), roots->after_cut);
    }
    return error_pass(&rules->memory.fault, error) &&
           check_living(self, json, options->json_schema != NULL, error) &&
           (!is_bound || rules->terms.items[roots->start].is_live ||
            (options->regex && !is_forced(options) && !after_marker
                 ? error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "an answer that follows reasoning cannot begin with whitespace") ||
                       error_within(error, "regex")
                 : error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "a marker that the answer needs is one of this model's end tokens; "
                             "choose another parser")));
}

void reply_grammar_add_key(const reply_grammar_model *model, const ingle_prompt *prompt,
                           const ingle_request_options *options, buffer *key) {
    const reasoning_syntax *tags = prompt->is_chat ? model->syntax.reasoning : NULL;
    const char *texts[] = {options->json_schema, options->regex, options->called_tool,
                           tools_of(model, prompt, options)};
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        buffer_add_byte(key, texts[i] != NULL);
        buffer_add(key, texts[i] ? texts[i] : "", texts[i] ? strlen(texts[i]) + 1 : 0);
    }
    bool flags[] = {options->must_call, prompt->is_chat, prompt->in_reasoning, prompt->continues,
                    tags && model->vocabulary &&
                        ends_with_tag(model->vocabulary, prompt, tags->close)};
    buffer_add(key, flags, sizeof flags);
}

bool reply_grammar_build(grammar *rules, const reply_grammar_model *model,
                         const ingle_prompt *prompt, const ingle_request_options *options,
                         reply_grammar *roots, ingle_error *error) {
    reply_builder self = {rules, model};
    const char *text = tools_of(model, prompt, options);
    *roots = (reply_grammar){0};
    if (!text && !has_format(options) && !is_forced(options))
        return true;
    if (options->json_schema && options->regex)
        return error_set(error, INGLE_ERROR_ARGUMENT, "give json_schema or regex, not both");
    bool ok = (!text || json_parse(text, strlen(text), JSON_STRICT, &roots->tools, error) ||
               error_within(error, "tools")) &&
              check_forcing(&self, prompt, options, roots->tools, error) &&
              (grammar_start(rules) || error_memory(error)) &&
              build(&self, prompt, options, roots->tools, roots, error);
    free(self.tools.items);
    return ok;
}
