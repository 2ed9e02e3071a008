#include "chat/builtin.h"

#include "base/embedded.h"
#include "base/memory.h"
#include "chat/go_template.h"

#include <strings.h>

extern const embedded_file chat_templates[]; /* the files in templates/ */

typedef struct evidence {
    const gguf_file *file;
    const gguf_string *tokens;
    size_t count;
    const char *architecture, *renderer, *go_template; /* or empty */
} evidence;

typedef struct builtin {
    const char *clues[2];                /* tokens */
    bool (*fits)(const evidence *model); /* or NULL */
    const char *settings;                /* what the files need */
    const char *files[2];
} builtin;

/* Empty unless the key holds a string. */
static const char *text_of(const gguf_file *file, const char *key) {
    const gguf_value *value = gguf_find(file, key);
    return value ? value->string.text : "";
}

static int64_t integer_of(const gguf_file *file, const char *key) {
    int64_t integer = -1;
    gguf_get_integer(file, key, &integer, NULL);
    return integer;
}

static bool is_qwen35(const evidence *model) {
    return string_starts_with(model->architecture, "qwen35");
}

static bool is_qwen3_coder(const evidence *model) {
    return strcmp(model->renderer, "qwen3-coder") == 0;
}

/* Only the small ones have an embedding for each layer. */
static bool is_small_gemma4(const evidence *model) {
    return integer_of(model->file, "gemma4.embedding_length_per_layer_input") > 0;
}

/* Later vocabularies keep the token, but their models do not write it. */
static bool writes_call_ids(const evidence *model) {
    return strstr(model->go_template, "[CALL_ID]") != NULL;
}

static bool is_sentencepiece(const evidence *model) {
    return strcmp(text_of(model->file, "tokenizer.ggml.model"), "llama") == 0;
}

#define THINKS(opener)                         \
    "{% set tags = ['<think>', '</think>'] %}" \
    "{% set opener = '<think>\n\n</think>\n\n' if enable_thinking is false else '" opener "' %}"
#define CHATML(calls) \
    { "chatml_" calls ".jinja", "chatml.jinja" }
#define SET(name, value) "{% set " #name " = " value " %}"

/* The first that fits is chosen. */
static const builtin builtins[] = {
    {{"<|im_start|>"}, is_qwen3_coder, SET(opener, "''"), CHATML("tags")},
    {{"<|im_start|>"}, is_qwen35, THINKS("<think>\n"), CHATML("tags")},
    {{"<|im_start|>", "<think>"}, NULL, THINKS(""), CHATML("json")},
    {{"<|im_start|>"}, NULL, SET(opener, "''"), CHATML("json")},
    {{"<|start_header_id|>"},
     NULL,
     SET(head, "'<|start_header_id|>'") SET(neck, "'<|end_header_id|>'") SET(foot, "'<|eot_id|>'"),
     {"llama.jinja"}},
    {{"<|header_start|>"},
     NULL,
     SET(head, "'<|header_start|>'") SET(neck, "'<|header_end|>'")
         SET(foot, "'<|eot|>'") "{# Its calls follow <|python_start|>. #}",
     {"llama.jinja"}},
    {{"<start_of_turn>"}, NULL, "", {"gemma.jinja"}},
    {{"<|turn>"}, is_small_gemma4, SET(rest, "''"), {"gemma4.jinja"}},
    {{"<|turn>"}, NULL, SET(rest, "'<|channel>thought\n<channel|>'"), {"gemma4.jinja"}},
    {{"<|channel|>", "<|start|>"}, NULL, "", {"harmony.jinja"}},
    {{"[gMASK]", "<arg_key>"}, NULL, "", {"glm.jinja"}},
    {{"[SYSTEM_PROMPT]"}, writes_call_ids, SET(version, "11"), {"mistral.jinja"}},
    {{"[SYSTEM_PROMPT]", "[ARGS]"}, NULL, SET(version, "13"), {"mistral.jinja"}},
    {{"[SYSTEM_PROMPT]"}, NULL, SET(version, "7"), {"mistral.jinja"}},
    {{"[INST]"}, is_sentencepiece, SET(gap, "' '"), {"instructions.jinja"}},
    {{"[INST]"}, NULL, SET(gap, "''"), {"instructions.jinja"}},
};

/* Ollama gives a base model, or one that it renders by its own code, just "{{ .Prompt }}". */
static bool has_turns(const char *go_template) {
    char rest[sizeof "{{.Prompt}}" + 1] = {0};
    for (size_t size = 0; *go_template && size + 1 < sizeof rest; go_template++)
        if (!strchr(" \t\r\n-", *go_template))
            rest[size++] = *go_template;
    return *rest && strcmp(rest, "{{.Prompt}}") != 0;
}

/* Ollama's template knows best, since a vocabulary has the tokens of its ancestors' chats too. */
static bool has_clue(const evidence *model, const char *clue) {
    if (*model->go_template)
        return strstr(model->go_template, clue) != NULL;
    for (size_t id = 0; id < model->count; id++)
        if (strcmp(model->tokens[id].text, clue) == 0)
            return true;
    return false;
}

static bool has_word(const char *name, const char *word) {
    for (size_t size; *name; name += size + (name[size] != '\0'))
        if ((size = strcspn(name, " -_")) == strlen(word) && strncasecmp(name, word, size) == 0)
            return true;
    return false;
}

/* Base models have the same tokens, but end their texts with another. */
static bool is_for_chat(const evidence *model) {
    static const char *const ends[] = {"<|im_end|>",    "<|eot_id|>", "<|eot|>",
                                       "<end_of_turn>", "<turn|>",    "<|return|>"};
    static const char *const words[] = {"instruct", "chat", "it"};
    int64_t end = integer_of(model->file, "tokenizer.ggml.eos_token_id");
    for (size_t i = 0; i < COUNT_OF(ends) && end >= 0 && end < (int64_t)model->count; i++)
        if (strcmp(model->tokens[end].text, ends[i]) == 0)
            return true;
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (has_word(text_of(model->file, "general.name"), words[i]) ||
            has_word(text_of(model->file, "general.finetune"), words[i]))
            return true;
    return false;
}

static bool add_builtin(const evidence *model, buffer *source) {
    for (const builtin *row = builtins; row < builtins + COUNT_OF(builtins); row++) {
        if ((row->fits && !row->fits(model)) || !has_clue(model, row->clues[0]) ||
            (row->clues[1] && !has_clue(model, row->clues[1])))
            continue;
        buffer_add_string(source, row->settings);
        for (size_t i = 0; i < COUNT_OF(row->files) && row->files[i]; i++)
            buffer_add_string(source, embedded_find(chat_templates, row->files[i])->bytes);
        return true;
    }
    return false;
}

bool builtin_choose(const gguf_file *file, const gguf_string *tokens, size_t count,
                    const json_object *modelfile, buffer *source, ingle_error *error) {
    const char *renderer = json_get_string(modelfile, "renderer");
    const char *go_template = json_get_string(modelfile, "template");
    evidence model = {file, tokens, count, text_of(file, "general.architecture"),
                      renderer ? renderer : ""};
    model.go_template =
        !*model.renderer && go_template && has_turns(go_template) ? go_template : "";
    bool ollama_chats = *model.renderer || *model.go_template;
    if (!ollama_chats && !is_for_chat(&model))
        return true;
    if (go_template_translate(model.go_template, source) || add_builtin(&model, source) ||
        !ollama_chats)
        return !source->failed || error_memory(error);
    return error_set(error, INGLE_ERROR_TEMPLATE,
                     "the model has a chat template only in Ollama's own form, and it is like none "
                     "that ingle knows; name a Jinja template with --chat-template");
}
