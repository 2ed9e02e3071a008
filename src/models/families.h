/* One function a model type, each with a row in model.c's registry. Near relatives share a file. */
#pragma once

#include "models/blocks.h"
#include "models/heads/head.h"

void bert_build(builder *build);
void distilbert_build(builder *build);
void gemma3_build(builder *build);
void gemma4_build(builder *build);
void gemma4_unified_build(builder *build);
void glm_build(builder *build);
void glm4_build(builder *build);
void glm4v_build(builder *build);
void glm4_moe_build(builder *build);
void glm4v_moe_build(builder *build);
void glm4_moe_lite_build(builder *build);
void gpt_oss_build(builder *build);
void llama_build(builder *build);
void llama4_build(builder *build);
void mistral_build(builder *build);
void ministral3_build(builder *build);
void modernbert_build(builder *build);
void mpnet_build(builder *build);
void nomic_bert_build(builder *build);
void qwen2_build(builder *build);
void qwen2_vl_build(builder *build);
void qwen2_moe_build(builder *build);
void qwen3_build(builder *build);
void qwen3_vl_build(builder *build);
void qwen3_moe_build(builder *build);
void qwen3_vl_moe_build(builder *build);
void qwen3_omni_moe_build(builder *build);
void qwen3_next_build(builder *build);
void qwen3_5_build(builder *build);
void qwen3_5_moe_build(builder *build);
void roberta_build(builder *build);

/* ---- What later families keep from earlier ones ---------------------------------------------- */

/* The defaults of the experts of a Qwen or a GLM. */
typedef struct expert_sizes {
    int32_t count, chosen, width, shared_width;
    bool normalizes;
} expert_sizes;

/* The current layer's sliding window, if the layer is one that may slide. */
int32_t qwen2_read_sliding_window(const builder *build, bool may_slide);
/* Whether the current layer comes after the first `max_window_layers`. */
bool qwen2_layer_is_late(const builder *build);
experts_block qwen2_moe_read_experts(builder *build, expert_sizes defaults);
/* The second half of a layer: the experts, or in some layers a dense MLP. With NULL, all are dense.
 */
void qwen2_moe_build_mlp(builder *build, const experts_block *experts);

experts_block glm4_moe_read_experts(builder *build, expert_sizes defaults, double scale);
/* Likewise. */
void glm4_moe_build_mlp(builder *build, experts_block experts);

float gemma3_read_soft_cap(const builder *build);
