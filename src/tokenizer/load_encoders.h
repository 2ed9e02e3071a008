/* The tokenizers of BERT and XLM-RoBERTa, from files that have their tokens but not their rules. */
#pragma once

#include "tokenizer/parts.h"

/* Whether the file's tokenizer is one of those. */
bool load_encoders_takes(const gguf_file *file);
/* Fills a zeroed tokenizer. */
bool load_encoders_gguf(const gguf_file *file, tokenizer *result, ingle_error *error);
/* Likewise from BERT's vocab.txt, which has a token on each line, and the folder's settings. */
bool load_encoders_lines(slice text, const char *folder, tokenizer *result, ingle_error *error);
