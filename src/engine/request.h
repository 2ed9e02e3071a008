/* A prompt, the answer that is generated for it, and the events that report it. The functions here
 * are those of ingle.h, for arguments that have been checked. */
#pragma once

#include "chat/syntax.h"
#include "engine/biases.h"
#include "engine/engine.h"
#include "engine/pooling.h"
#include "grammar/lexicon.h"
#include "tokenizer/tokenizer.h"

/* What a checkpoint says about all its requests. */
typedef struct request_rules {
    tokenizer *vocabulary; /* or NULL: tokens without text */
    token_list end_tokens;
    pooling_rule pooling;
    chat_syntax syntax;
    bool can_think;
    lexicon *arranged; /* NULL until grammar_matcher_new needs it */
    bool is_embedder;
    buffer embedding_prompts;   /* each closed by NUL, the default first; empty if none is that */
    json_object *named_prompts; /* or NULL */
    model_biases biases;
    ingle_request_options defaults;
    char *stops[INGLE_MAX_STOPS]; /* those of `defaults` */
} request_rules;

void request_rules_free(request_rules *rules);
bool request_token_ends(const request_rules *rules, int32_t token);

/* `rules` must outlive the engine. The sampling has its seed. `lora` is the number of the
 * options' adapter. */
ingle_request *request_submit(engine *core, request_rules *rules, const ingle_prompt *prompt,
                              const ingle_request_options *options, int32_t lora,
                              ingle_error *error);
bool request_next(ingle_request *request, int timeout_ms, ingle_event *event);
bool request_continue(ingle_request *request, const ingle_prompt *prompt, ingle_error *error);
engine_task *request_task(ingle_request *request);
