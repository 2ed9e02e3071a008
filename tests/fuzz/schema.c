/* The first byte chooses a tool parser, or none, and whether the tool is strict; the rest is a
 * schema, for the answer or for a tool that must be called. A walk through the masks must never be
 * stuck, and what it finishes must be JSON, or calls that are whole. */
#include "base/hash.h"
#include "base/memory.h"
#include "chat/reply_grammar.h"
#include "chat/split.h"
#include "grammar/mask.h"

#include <assert.h>
#include <string.h>

/* Few enough that nothing nests deeper than a reader of calls or of JSON allows. */
enum { END = 256, VOCABULARY, MAX_OPENINGS = 40, MAX_TOKENS = 300 };

static tokenizer *make_vocabulary(void) {
    buffer json = {0};
    buffer_add_string(&json, "{\"decoder\": {\"type\": \"ByteFallback\"}, \"model\": {\"type\": "
                             "\"BPE\", \"byte_fallback\": true, \"merges\": [], \"vocab\": {");
    for (int byte = 0; byte < END; byte++)
        buffer_add_format(&json, "\"<0x%02X>\": %d, ", byte, byte);
    buffer_add_format(&json, "\"end\": %d}}}", END);
    tokenizer *made = tokenizer_parse(json.data, json.size, NULL);
    assert(made);
    buffer_free(&json);
    return made;
}

/* Returns whether the text came to its end. */
static bool wander(masker *masks, text_state state, uint64_t seed, buffer *text) {
    for (int openings = 0; text->size < MAX_TOKENS && openings < MAX_OPENINGS;) {
        uint32_t mask[DIV_UP(VOCABULARY, 32)];
        masker_tidy(masks, &state, 2000);
        masker_fill(masks, &state, mask);
        int32_t chosen = -1, count = 0;
        for (int32_t token = 0; token < VOCABULARY; token++)
            if (mask[token / 32] >> token % 32 & 1 && random_below(&seed, ++count) == 0)
                chosen = token;
        bool goes_on = chosen >= 0 && masker_step(masks, &state, chosen);
        if (!grammar_arena_is_sound(&masks->rules.memory))
            return false;
        assert(goes_on);
        if (chosen == END)
            return true;
        openings += chosen == '[' || chosen == '{';
        buffer_add_byte(text, (char)chosen);
    }
    return false;
}

static void hear(void *whole_calls, const ingle_event *event) {
    assert(event->kind != INGLE_EVENT_TEXT);
    *(int *)whole_calls += event->call_is_whole;
}

static void check_reply(const buffer *text, chat_syntax syntax, const char *tools_json) {
    json_object *parsed = NULL;
    const char *json = syntax.calls ? tools_json : buffer_string(text);
    bool parses = json_parse(json, strlen(json), JSON_STRICT, &parsed, NULL);
    assert(parses || strstr(json, "\\u0000")); /* which JSON allows in a key, but json-c does not */
    if (syntax.calls) {
        int whole_calls = 0;
        reply_splitter parts;
        split_start(&parts, &(split_options){syntax, parsed, .emit = hear, &whole_calls});
        split_add(&parts, text->data, text->size, false);
        split_finish(&parts, true);
        assert(whole_calls > 0 && whole_calls == parts.call_count);
        split_free(&parts);
    }
    json_object_put(parsed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const parsers[] = {"none",   "hermes",  "qwen3_coder", "glm45",
                                          "gemma4", "mistral", "pythonic",    "kimi_k2"};
    static int32_t end = END;
    static token_list ends = {&end, 1};
    static lexicon *tokens;
    if (!tokens)
        tokens = lexicon_new(make_vocabulary(), &ends, VOCABULARY);
    if (size < 1)
        return 0;
    reply_grammar_model model = {tokens->vocabulary, &ends};
    syntax_choose("none", parsers[data[0] % COUNT_OF(parsers)], "", &model.syntax, NULL);
    char *schema = mem_string_sized((const char *)data + 1, size - 1);
    char *tools = string_format("[{\"name\": \"f\", \"strict\": %s, \"parameters\": %s}]",
                                data[0] & 8 ? "true" : "false", schema);
    ingle_request_options options = {.max_calls = -1,
                                     .json_schema = model.syntax.calls ? NULL : schema,
                                     .must_call = model.syntax.calls != NULL};
    grammar rules = {0};
    masker masks = {0};
    reply_grammar roots;
    buffer text = {0};
    if (reply_grammar_build(&rules, &model, &(ingle_prompt){.is_chat = true, .tools_json = tools},
                            &options, &roots, NULL) &&
        masker_start(&masks, tokens, &rules) &&
        wander(&masks, masker_enter(&masks, roots.start), hash_add(size, data[0]), &text))
        check_reply(&text, model.syntax, tools);
    buffer_free(&text);
    masker_free(&masks);
    grammar_free(&rules);
    json_object_put(roots.tools);
    free(tools);
    free(schema);
    return 0;
}
