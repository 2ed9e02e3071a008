/* sentence-transformers' files: its modules, its prompts and its limit on length. */
#pragma once

#include "engine/request.h"
#include "models/reading.h"

#define MODULES_FILE "modules.json"
#define PROMPTS_FILE "config_sentence_transformers.json"
#define TRANSFORMER_FILE "sentence_bert_config.json"

/* The tokens whose logits a LogitScore module compares; negative where there is none. */
typedef struct verdict_tokens {
    int32_t yes, no;
} verdict_tokens;

/* Overwrites the pooling and the tokens, and adds to `head`, if the folder has modules. */
bool modules_read(const char *folder, pooling_rule *pooling, readout *head,
                  verdict_tokens *verdicts, ingle_error *error);
/* Whether their list is a regular file, on which a listing cannot hang. */
bool modules_are_in(const char *folder);
/* Whether they are those of a CrossEncoder. */
bool modules_rerank(const char *folder);

/* Sets the rules' prompts, and has their vocabulary, which may be NULL, ignore case if it must. */
bool modules_read_text(const char *folder, request_rules *rules, ingle_error *error);
/* Lowers *tokens to the most that an encoder's input should have. */
bool modules_read_limit(const char *folder, int32_t *tokens, ingle_error *error);
