/* Plays a model that is held to a grammar, with no weights. Each line of input is a JSON object
 * that loads a tokenizer and a template, or describes a request; each line of output answers one.
 *
 * With "reply", the model tries to write that text, and the answer says whether it could. Otherwise
 * it takes allowed tokens at random. "check" tries every token against each mask. */
#include "api/model.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/memory.h"
#include "chat/reply.h"
#include "chat/reply_grammar.h"
#include "grammar/mask.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

static ingle_model *model;
static json_object *input, *output;
static ingle_error error;

static int32_t integer(const char *key) {
    return json_object_get_int(json_get(input, key));
}

static void hear(void *parts, const ingle_event *event) {
    json_object *part = json_object_new_array();
    json_append(part, json_object_new_int((int)event->kind));
    json_append(part,
                json_object_new_string_len(event->text ? event->text : "", (int)event->text_size));
    json_append(part, json_object_new_boolean(event->call_is_whole));
    json_append(parts, part);
}

static bool allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

/* Half the time it prefers to end, or else a token with punctuation in it, so that values do. */
static int32_t pick(const uint32_t *mask, uint64_t *seed) {
    int32_t chosen = -1, count = 0;
    bool prefers = random_below(seed, 2);
    for (int32_t token = 0; token < model->info.vocab_size; token++) {
        if (prefers && allows(mask, token) && ingle_token_ends(model, token))
            return token;
        size_t size = 0;
        const char *bytes = allows(mask, token) ? ingle_token_bytes(model, token, &size) : NULL;
        bool is_punctuation = false;
        for (size_t at = 0; at < size; at++)
            is_punctuation |= bytes[at] && strchr("\"]})<@\n", bytes[at]);
        int32_t odds = !bytes ? 0 : prefers && is_punctuation ? 200 : 1;
        if (odds && random_below(seed, count += odds) < odds)
            chosen = token;
    }
    return chosen;
}

static bool play(masker *masks, text_state state, chat_reply *reply, const token_list *script) {
    uint32_t *mask = mem_array(masks->tokens->words, sizeof *mask);
    uint64_t seed = (uint64_t)integer("seed");
    bool is_scripted = json_get(input, "reply") && !integer("go_on"), has_ended = false;
    for (size_t at = 0; !has_ended && at < script->count + 3000; at++) {
        masker_tidy(masks, &state, seed % 2 ? MASKER_SPARE_TERMS : 3000);
        masker_fill(masks, &state, mask);
        for (int32_t token = 0; integer("check") && token < model->info.vocab_size; token++) {
            text_state next = state;
            assert(allows(mask, token) == masker_step(masks, &next, token));
        }
        int32_t token = at < script->count ? script->ids[at]
                        : is_scripted      ? model->rules.end_tokens.ids[0]
                                           : pick(mask, &seed);
        assert(token >= 0 || !grammar_arena_is_sound(&masks->rules.memory));
        if (token < 0 || !allows(mask, token))
            break;
        masker_step(masks, &state, token);
        if (!(has_ended = ingle_token_ends(model, token)))
            chat_reply_add(reply, token);
    }
    chat_reply_finish(reply, has_ended);
    free(mask);
    return json_put(output, "ended", json_object_new_boolean(has_ended));
}

static bool answer(const ingle_prompt *prompt, grammar *rules, token_list *script) {
    const request_rules *known = &model->rules;
    ingle_request_options options = {.max_calls = -1,
                                     .json_schema = json_get_string(input, "json_schema"),
                                     .regex = json_get_string(input, "regex"),
                                     .must_call = integer("must_call"),
                                     .called_tool = json_get_string(input, "called_tool")};
    json_object *text = json_get(input, "reply"), *parts = json_object_new_array();
    reply_grammar roots;
    json_put(output, "parts", parts);
    if (!reply_grammar_build(rules,
                             &(reply_grammar_model){known->vocabulary, &known->end_tokens,
                                                    known->syntax, known->can_think},
                             prompt, &options, &roots, &error) ||
        (text && !tokenizer_encode(known->vocabulary, json_object_get_string(text),
                                   (size_t)json_object_get_string_len(text), NULL, false, script,
                                   &error))) {
        json_object_put(roots.tools);
        return false;
    }
    chat_reply *reply =
        chat_reply_new(&(chat_reply_options){known->vocabulary, true, prompt->in_reasoning,
                                             .syntax = known->syntax, roots.tools, -1, .emit = hear,
                                             parts, options.json_schema || options.regex,
                                             .is_forced = options.must_call || options.called_tool},
                       &error);
    masker masks = {0};
    bool ok = reply && masker_start(&masks, known->arranged, rules) &&
              play(&masks, masker_enter(&masks, roots.start), reply, script) &&
              error_pass(&masks.rules.memory.fault, &error);
    masker_free(&masks);
    chat_reply_free(reply);
    json_object_put(roots.tools);
    return ok;
}

static bool request(void) {
    ingle_conversation conversation = {&(ingle_message){"user", "Well?"}, 1,
                                       .tools_json = json_get_string(input, "tools"),
                                       .thinking = (ingle_thinking)integer("thinking")};
    ingle_prompt *prompt = ingle_apply_template(model, &conversation, &error);
    grammar rules = {0};
    token_list script = {0};
    bool ok = prompt && answer(prompt, &rules, &script);
    grammar_free(&rules);
    free(script.ids);
    ingle_prompt_free(prompt);
    return ok;
}

static bool load(void) {
    ingle_model_options options = {.text_only = true,
                                   .chat_template = json_get_string(input, "template"),
                                   .tool_parser = json_get_string(input, "tool_parser"),
                                   .reasoning_parser = json_get_string(input, "reasoning_parser")};
    ingle_model_free(model);
    if (!(model = ingle_model_load(json_get_string(input, "load"), &options, &error)))
        return false;
    request_rules *rules = &model->rules;
    rules->arranged = lexicon_new(rules->vocabulary, &rules->end_tokens, model->info.vocab_size);
    return true;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        output = json_object_new_object();
        if (!json_parse(line, (size_t)size, JSON_STRICT, &input, &error) ||
            !(json_get(input, "load") ? load() : model && request())) {
            json_put_string(output, "status", ingle_status_text(error.status));
            json_put_string(output, "error", error.message);
        }
        puts(json_object_to_json_string_ext(output, JSON_C_TO_STRING_PLAIN));
        json_object_put(input);
        json_object_put(output);
    }
    free(line);
    ingle_model_free(model);
    return 0;
}
