#include "chat/garbling.h"

#include "chat/pattern.h"

/* clang-format off */

#define NOTHING NOT("")
#define NAMED_OBJECT "{ \"name\" : \"" KNOWN "\""

/* Each argument is a group's ways:
 *   open    the markers that open a call
 *   prefix  what may come before its name
 *   joint   and after
 *   sure    what shows after a name that this is a call, even if nothing opened it
 *   close   the markers that end a call */
#define GARBLING(open, prefix, joint, sure, close, ...)                                            \
    .opener = " " ONE(open),                                                                       \
    .joints = ANY(" " ONE(joint)),                                                                 \
    .closers = SOME(" " ONE(close)),                                                               \
    .forms = FORMS(                                                                                \
        {OPENING(open, close) ENVELOPE, BODY_ENVELOPE},                                            \
        {OPENING(open, close) "@\"name\" :", BODY_ENVELOPE},                                       \
        {OPENING(open, close) PREFIXES(prefix) KNOWN                                               \
             "@" ONE(sure OR ANY(" " ONE(joint)) " " ONE("{" OR "(" OR close OR TURN_END)),        \
         BODY_JSON},                                                                               \
        {OPENING(open, close) PREFIXES(prefix) WORD "@" ONE(sure OR ANY(" " ONE(joint)) " {"),     \
         BODY_JSON},                                                                               \
        {PREFIXES(prefix) KNOWN "@" ONE(sure), BODY_JSON, .is_bare = true},                        \
        {PREFIXES(prefix) KNOWN "@" NOT(" = {") ANY(" " ONE(joint)) " {", BODY_JSON, TENTATIVE},   \
        {ENVELOPE, BODY_ENVELOPE, NULL, CALL_FIRST, TENTATIVE},                                    \
        {"@" NAMED_OBJECT, BODY_ENVELOPE, TENTATIVE},                                              \
        __VA_ARGS__)

#define OPENING(open, close) ONE(open) " " ANY(ONE(open OR close OR WRAPPER_OPEN) " ")
#define ENVELOPE ANY("[ ") "@{"
#define PREFIXES(prefix) ANY(NOT(KNOWN NOT(WORD OR ":" OR "=" OR "<｜")) ONE(prefix OR "functions.") " ")
#define TENTATIVE .is_bare = true, .is_tentative = true
#define PYTHON {MAYBE("[ ") KNOWN "@(", BODY_KEYWORDS, NULL, CALL_FIRST, TENTATIVE}
#define NO_MORE {NULL}

/* ---- Arguments between tags ------------------------------------------------------------------ */

/* Qwen's models mix their two syntaxes. */
#define QWEN_OPEN "<tool_call" MAYBE("s") ONE(">" OR "@\n")
#define QWEN_NAME(tag) ONE("<" tag ONE("=" OR " name=" OR ">" OR ":" OR " @" KNOWN) OR tag "=") ANY("\"" OR "'" OR "=")
#define QWEN_KEY "<parameter"
#define QWEN_CLOSE "</tool_call" MAYBE("s") ONE(">" OR "@\n" OR TURN_END) OR "</function>" OR "</parameter>"
#define QWEN_NEXT TURN_END OR "<tool_call>" OR "<function="

const call_garbling garbling_qwen = {
    GARBLING(QWEN_OPEN,
             QWEN_NAME("function") OR "<@" KNOWN ">",
             "\"" OR ">" OR "<function=" KNOWN ">" OR "<tool_call>@ " QWEN_KEY OR FENCE MAYBE("json"),
             MAYBE("\"") MAYBE(">") " " QWEN_KEY ONE("=" OR " name="),
             QWEN_CLOSE,
             NO_MORE),
    .key = " " ONE(SOME(QWEN_NAME("parameter") " " MAYBE("</parameter>"))
                       ONE(KNOWN NOT(WORD) OR WORD) MAYBE("\"" OR "'")
                       ONE(">" MAYBE(">@\n") OR "@\n") "~"
                   OR QWEN_KEY "=" KNOWN "="
                   OR MAYBE("<") KNOWN ">~"),
    .key_start = QWEN_KEY ONE(NOT(WORD) OR KNOWN),
    .value_start = "<" ONE("parameter" OR KNOWN),
    .value_end = "~" ONE("</parameter>" ANY(" </parameter>") OR "<parameter>"
                         OR "</" ONE("parameter" MAYBE("s>") OR KNOWN ">")),
    .end = " " ONE("</tool_call>" OR QWEN_NEXT),
    .abrupt_end = ONE("</function>" ANY(" </function>" OR " </parameter>") " "
                          ONE("</tool_call>" OR QWEN_NEXT)
                      OR "</tool_call>" ANY(" " ONE(QWEN_CLOSE)) " " ONE(QWEN_NEXT)
                      OR "<tool_call> <function="),
    .early_end = SOME(" " ONE(QWEN_CLOSE)) "@ " QWEN_KEY "=",
};

#define GLM_KEY_END ONE(ANY(" " ONE("</arg_key>" OR "<arg_key>" OR "</arg_value>")) SOME(" <arg_value>") \
                            ANY(" </arg_key>")                                                           \
                        OR SOME(" </arg_key>") "~")
#define GLM_CLOSE "</tool_call>" OR "</arg_value>"

const call_garbling garbling_glm = {
    GARBLING("<tool_call>",
             NOTHING,
             "<tool_call>@ <arg_key>" OR FENCE MAYBE("json"),
             " " ONE("<arg_key>" OR MAYBE("<tool_call>") WORD ONE("</arg_key>" OR "<arg_key></arg_key>")),
             GLM_CLOSE,
             NO_MORE),
    .key = " " ONE(SOME("<arg_key> ") ANY("</arg_value> " OR "</arg_key> ") WORD GLM_KEY_END
                   OR MAYBE("<tool_call>" OR "</arg_key>") KNOWN GLM_KEY_END),
    .key_start = "<arg_key>",
    .value_start = "<arg_value>" NOT(" " ONE("</" OR "<arg_key>")),
    .value_end = ONE("</arg_value>" OR "<arg_value>" OR "</arg_key>") ANY(" </arg_value>"),
    .end = " " ONE(TURN_END OR "<tool_call>"),
    .abrupt_end = ONE("</tool_call>" ANY(" " ONE(GLM_CLOSE)) " " ONE(TURN_END OR "<tool_call>")
                      OR "<tool_call>" WORD " <arg_key>"),
    .early_end = SOME(" " ONE(GLM_CLOSE)) "@ <arg_key>",
};

/* ---- Arguments in braces --------------------------------------------------------------------- */

const call_garbling garbling_llama = {
    GARBLING("<|python_tag|>" OR "<|python_start|>",
             QWEN_NAME("function") OR "[",
             "\"" OR ">" OR "=" OR "</function>@ {" OR "<function=" KNOWN ">",
             NOTHING,
             "</function>" OR "<function>@ " TURN_END OR "<|python_end|>" OR "<|eom_id|>",
             {"<function=" KNOWN "@(", BODY_KEYWORDS, TENTATIVE},
             {SOME("[ ") KNOWN "@(", BODY_KEYWORDS, NULL, CALL_FIRST, true},
             PYTHON),
};

const call_garbling garbling_mistral = {
    GARBLING("[TOOL_CALLS]",
             "[ARGS]" OR "[CALL_ID]",
             "[CALL_ID]" MAYBE(WORD) OR "[ARGS]" MAYBE(WORD "@" ONE("{" OR "[")) OR "[TOOL_CALLS]@ " ONE("{" OR "[ARGS]" OR "[CALL_ID]")
                 OR FENCE MAYBE("json"),
             MAYBE("[TOOL_CALLS]") ONE("[ARGS]" OR "[CALL_ID]"),
             "[/TOOL_CALLS]" OR "[ARGS]@ " ONE(TURN_END OR "[TOOL_CALLS]"),
             NO_MORE),
    .id_bytes = 9,
};

const call_garbling garbling_granite = {
    GARBLING("<|tool_call|>" OR "<tool_call>",
             NOTHING,
             NOTHING,
             NOTHING,
             "</tool_call>" OR "</|tool_call|>",
             NO_MORE),
};

const call_garbling garbling_deepseek = {
    GARBLING(CALLS_BEGIN OR CALL_BEGIN,
             SOME("function") ONE(SEPARATOR OR CALL_BEGIN OR "@" KNOWN) OR SEPARATOR,
             SEPARATOR OR CALL_BEGIN "@ " ONE("{" OR SEPARATOR OR FENCE) OR FENCE MAYBE("json") OR "json",
             " " SEPARATOR " " ONE("{" OR FENCE),
             MAYBE(FENCE " ") ONE(CALL_END OR CALLS_END OR SEPARATOR NOT(" " ONE("{" OR WORD))),
             NO_MORE),
};

#define KIMI_ARGUMENTS "<|tool_call_argument_begin|>"

const call_garbling garbling_kimi = {
    GARBLING("<|tool_call" ONE("s_section" OR "_section" OR "") "_begin|>",
             KIMI_ARGUMENTS,
             ":" MAYBE(WORD) OR KIMI_ARGUMENTS OR "<|tool_call_begin|>@ " ONE("{" OR KIMI_ARGUMENTS)
                 OR FENCE MAYBE("json"),
             MAYBE(":" WORD) " " KIMI_ARGUMENTS,
             "<|tool_call" ONE("s_section" OR "_section" OR "") "_end|>" OR KIMI_ARGUMENTS NOT(" {"),
             NO_MORE),
};

const call_garbling garbling_gemma = {
    GARBLING("<|tool_call>" OR "<|tool_call|>" OR "<tool_call>",
             "call" ONE(":" OR " @" KNOWN) OR ":" OR "default_api" ONE(":" OR ".") OR "<|tool_call>",
             ":" OR "=",
             "{" WORD ":<|\"|>",
             "<tool_call|>" OR "</tool_call>" OR "<|tool_response>",
             {"call:" KNOWN "@(", BODY_KEYWORDS, TENTATIVE},
             PYTHON),
};

/* Its headers are left to harmony.h. */
const call_garbling garbling_harmony = {
    .opener = " " ONE("<|start|>" OR "<|channel|>"),
    .joints = ANY(" " ONE("<|message|>" OR "<|constrain|>" MAYBE("json") OR FENCE MAYBE("json"))),
    .closers = SOME(" " ONE("<|call|>" OR "<|return|>" OR "<|end|>" OR "<|message|>")),
    .forms = FORMS({ENVELOPE, BODY_ENVELOPE, NULL, CALL_FIRST, TENTATIVE}),
};

/* clang-format on */
