#include "chat/syntax.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "chat/garbling.h"
#include "chat/pattern.h"

#include <string.h>

/* ---- Reasoning ------------------------------------------------------------------------------- */

static const reasoning_syntax think = {"think", "<think>", "</think>", .cut = "\n</think>"};

static const reasoning_syntax mistral_thoughts = {"mistral", "[THINK]", "[/THINK]",
                                                  .cut = "[/THINK]"};

static const reasoning_syntax gemma_thoughts = {
    "gemma4", "<|channel>thought", "<channel|>", .cut = "\n<channel|>",
    .garbled_open = ONE("<|channel>" ANY("<|channel>") ONE(" thought" ANY("thought") OR "@\n") OR
                        "thought @<channel|>" OR "thought<|channel>")};

#define HARMONY_TYPE "(( | ?<\\|constrain\\|>)[a-z]{1,8})?$"

static const reasoning_syntax harmony_channels = {
    "harmony",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    .headers = {"<|end|>", "<|start|>assistant", "<|channel|>final*<|message|>",
                "<|channel|>commentary <|message|>"},
    .cut = "<|end|><|start|>assistant",
    .cut_again = "<|end|><|start|>assistant<|channel|>final<|message|>",
    .resume = "<|start|>assistant",
    .answer = "<|channel|>final*<|message|>",
    .answer_filler = "^" HARMONY_TYPE,
    .is_harmony = true,
};

/* ---- Calls ----------------------------------------------------------------------------------- */

#define QWEN_TAGS                                           \
    {                                                       \
        " <parameter=%>~", "~</parameter>", " </function>", \
            "\n<parameter=", "\n</function>\n</tool_call>"  \
    }

static const call_syntax hermes = {
    "hermes",
    FORMS({"<tool_call> @{", BODY_ENVELOPE, " </tool_call>"}),
    .spelling = {"", "<tool_call>\n{\"name\": \"", "\", \"arguments\": ", "}\n</tool_call>", "\n",
                 ""},
    .tags = QWEN_TAGS,
    .garbled = &garbling_qwen,
};

static const call_syntax qwen3_coder = {
    "qwen3_coder",
    FORMS({"<tool_call> <function=$>", BODY_TAGS}, {"<function=$>", BODY_TAGS, .is_bare = true},
          {"<tool_call> @{", BODY_ENVELOPE, " </tool_call>"}),
    .closers = {"</tool_call>"},
    .tags = QWEN_TAGS,
    .garbled = &garbling_qwen,
};

static const call_syntax glm = {
    "glm45",
    FORMS({"<tool_call> $ @<", BODY_TAGS}),
    .tags = {" <arg_key>%</arg_key> <arg_value>", "</arg_value>", " </tool_call>", "<arg_key>"},
    .end_token = "<|observation|>",
    .garbled = &garbling_glm,
};

/* A Llama writes JSON or Python, as its prompt asks. */
static const call_syntax llama = {
    "llama3_json",
    FORMS({"@{", BODY_ENVELOPE, NULL, CALL_FIRST, true},
          {"[ $@(", BODY_KEYWORDS, NULL, CALL_FIRST, true},
          {"<function=$>", BODY_JSON, " </function>", CALL_ANYWHERE, true},
          {", $@(", BODY_KEYWORDS, NULL, CALL_NEXT}),
    .leads = {"<|python_tag|> ", "<|python_start|> <|python_end|> ", "<|python_start|> "},
    .closers = {"]", ";", ",", "<|python_end|>"},
    .end_token = "<|eom_id|>",
    .spelling = {"", "{\"name\": \"", "\", \"parameters\": ", "}", "; ", ""},
    .garbled = &garbling_llama,
};

static const call_syntax mistral = {
    "mistral",
    FORMS({"[TOOL_CALLS] [ @{", BODY_ENVELOPE}, {"[TOOL_CALLS] $ [ARGS]", BODY_JSON},
          {"[TOOL_CALLS] $ [CALL_ID]*[ARGS]", BODY_JSON, .filler = "^\\w{1,32}$"},
          {"[TOOL_CALLS] $ @{", BODY_JSON}, {", @{", BODY_ENVELOPE, NULL, CALL_NEXT}),
    .closers = {"]"},
    .spelling = {"", "[TOOL_CALLS]", "[ARGS]", "", "", ""},
    .garbled = &garbling_mistral,
};

static const call_syntax granite = {
    "granite",
    FORMS({"<|tool_call|> [ @{", BODY_ENVELOPE}, {", @{", BODY_ENVELOPE, NULL, CALL_NEXT}),
    .closers = {"]"},
    .spelling = {"<|tool_call|>[", "{\"name\": \"", "\", \"arguments\": ", "}", ", ", "]"},
    .garbled = &garbling_granite,
};

static const call_form deepseek_forms[] = {
    {CALL_BEGIN "function" SEPARATOR "$ ```json", BODY_JSON, " ``` " CALL_END},
    {CALL_BEGIN " $ " SEPARATOR, BODY_JSON, " " CALL_END},
    {NULL},
};

static const call_syntax deepseek_v3 = {
    "deepseek_v3",
    deepseek_forms,
    .leads = {CALLS_BEGIN " "},
    .closers = {CALLS_END},
    .spelling = {CALLS_BEGIN, CALL_BEGIN "function" SEPARATOR, "\n```json\n", "\n```" CALL_END,
                 "\n", CALLS_END},
    .garbled = &garbling_deepseek,
};

static const call_syntax deepseek_v31 = {
    "deepseek_v31",
    deepseek_forms,
    .leads = {CALLS_BEGIN " "},
    .closers = {CALLS_END},
    .spelling = {CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, "", CALLS_END},
    .garbled = &garbling_deepseek,
};

static const call_syntax kimi = {
    "kimi_k2",
    FORMS({"<|tool_call_begin|> %:*<|tool_call_argument_begin|>", BODY_JSON, " <|tool_call_end|>",
           .filler = "^\\d{1,6}$"}),
    .leads = {"<|tool_calls_section_begin|> "},
    .closers = {"<|tool_calls_section_end|>"},
    .name_prefix = "functions.",
    .spelling = {"<|tool_calls_section_begin|>", "<|tool_call_begin|>functions.",
                 ":0<|tool_call_argument_begin|>", "<|tool_call_end|>", "",
                 "<|tool_calls_section_end|>"},
    .garbled = &garbling_kimi,
};

static const call_syntax gemma = {
    "gemma4",
    FORMS({"<|tool_call> call:$ @{", BODY_GEMMA, " <tool_call|>"}),
    .end_token = "<|tool_response>",
    .garbled = &garbling_gemma,
};

static const call_syntax harmony = {
    "harmony",
    FORMS({"to=$ <|channel|>*<|message|>", BODY_JSON, NULL, CALL_FIRST,
           .filler = "^(commentary|analysis)" HARMONY_TYPE},
          {"<|channel|>commentary to=$*<|message|>", BODY_JSON, .filler = "^" HARMONY_TYPE},
          {"<|channel|>analysis to=$*<|message|>", BODY_JSON, .filler = "^" HARMONY_TYPE}),
    .closers = {"<|call|>"},
    .name_prefix = "functions.",
    .end_token = "<|call|>",
    .garbled = &garbling_harmony,
};

/* ---- Choosing -------------------------------------------------------------------------------- */

/* A template gets the first row whose clues are all in it; a row with no clue is only a name. */
typedef struct choice {
    const char *name;
    const void *syntax;
    const char *clues[2];
} choice;

static const choice reasoning_choices[] = {
    {"harmony", &harmony_channels, {"<|channel|>"}},
    {"gemma4", &gemma_thoughts, {"<channel|>"}},
    {"mistral", &mistral_thoughts, {"[THINK]"}},
    {"think", &think, {""}},
    {"qwen3", &think},
    {"deepseek_r1", &think},
    {"glm45", &think},
    {"openai_gptoss", &harmony_channels},
    {"none"},
    {NULL},
};

static const choice call_choices[] = {
    {"harmony", &harmony, {"<|channel|>"}},
    {"gemma4", &gemma, {"<tool_call|>"}},
    {"kimi_k2", &kimi, {"<|tool_call_argument_begin|>"}},
    {"deepseek_v3", &deepseek_v3, {SEPARATOR, "```json"}},
    {"deepseek_v31", &deepseek_v31, {SEPARATOR}},
    {"glm45", &glm, {"<arg_key>"}},
    {"qwen3_coder", &qwen3_coder, {"<function=", "<parameter="}},
    {"mistral", &mistral, {"[TOOL_CALLS]"}},
    {"granite", &granite, {"<|tool_call|>", "<|start_of_role|>"}},
    {"pythonic", &llama, {"<|python_start|>"}},
    {"llama3_json", &llama, {"<|start_header_id|>", "ipython"}},
    {"hermes", &hermes, {""}},
    {"qwen3_xml", &qwen3_coder},
    {"glm47", &glm},
    {"llama4_pythonic", &llama},
    {"openai", &harmony},
    {"none"},
    {NULL},
};

static bool fits(const choice *row, const char *name, const char *source) {
    if (name && strcmp(name, "auto") != 0)
        return strcmp(name, row->name) == 0;
    return row->clues[0] && strstr(source, row->clues[0]) &&
           (!row->clues[1] || strstr(source, row->clues[1]));
}

static const choice *choose(const choice *rows, const char *kind, const char *name,
                            const char *source, ingle_error *error) {
    for (const choice *row = rows; row->name; row++)
        if (fits(row, name, source))
            return row;
    buffer names = {0};
    for (const choice *row = rows; row->name; row++)
        buffer_add_format(&names, ", %s", row->name);
    error_write(error, INGLE_ERROR_ARGUMENT, "there is no %s parser \"%.64s\"; choose from auto%s",
                kind, name, buffer_string(&names));
    buffer_free(&names);
    return NULL;
}

bool syntax_choose(const char *reasoning_name, const char *calls_name, const char *source,
                   chat_syntax *syntax, ingle_error *error) {
    const choice *reasoning = choose(reasoning_choices, "reasoning", reasoning_name, source, error);
    const choice *calls =
        reasoning ? choose(call_choices, "tool", calls_name, source, error) : NULL;
    if (calls)
        *syntax = (chat_syntax){reasoning->syntax, calls->syntax};
    return calls != NULL;
}

const call_spelling *syntax_plain_spelling(void) {
    return &hermes.spelling;
}

static bool holds(const char *pattern, const char *text, size_t size) {
    for (size_t at = 0, end = strlen(pattern); at + size <= end; at++)
        if (memcmp(pattern + at, text, size) == 0)
            return true;
    return false;
}

bool syntax_may_open_call(const call_syntax *calls, const char *text, size_t size) {
    bool opens = false;
    for (const call_form *form = calls->forms; form->head; form++)
        opens |= !form->is_bare && holds(form->head, text, size);
    for (const char *const *lead = calls->leads; *lead; lead++)
        opens |= holds(*lead, text, size);
    return opens;
}
