/* One function a family, each in its own file and with a row in model.c's registry. */
#pragma once

#include "models/builder.h"

void llama_build(builder *build);
void mistral_build(builder *build);
void qwen2_build(builder *build);
void qwen3_build(builder *build);

/* The current layer's window, by the rule that later Qwen families keep. */
int32_t qwen2_read_window(builder *build);
