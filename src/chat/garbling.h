/* How models garble each syntax of calls. */
#pragma once

#include "chat/syntax.h"

#define FORMS(...) ((const call_form[]){__VA_ARGS__, {NULL}})

/* DeepSeek's markers. */
#define CALLS_BEGIN "<｜tool▁calls▁begin｜>"
#define CALLS_END "<｜tool▁calls▁end｜>"
#define CALL_BEGIN "<｜tool▁call▁begin｜>"
#define CALL_END "<｜tool▁call▁end｜>"
#define SEPARATOR "<｜tool▁sep｜>"

extern const call_garbling garbling_qwen, garbling_glm, garbling_llama, garbling_mistral,
    garbling_granite, garbling_deepseek, garbling_kimi, garbling_gemma, garbling_harmony;
