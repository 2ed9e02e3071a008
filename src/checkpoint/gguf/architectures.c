/* What each of llama.cpp's architectures, and Ollama's, adds to the shared settings. Which layers
 * are of which kind, and how wide the experts are, is seen in the tensors: converters have spelled
 * those keys in many ways, or left them out. */
#include "checkpoint/gguf/settings.h"

#include "base/memory.h"

#include <stdio.h>

#define SET_SIZE(key, value) PUT_SIZE(self->config, key, value)
#define SET_NUMBER(key, value) PUT_NUMBER(self->config, key, value)
#define SET_BOOL(key, value) PUT_BOOL(self->config, key, value)
#define SET_FAMILY(name) PUT_STRING(self->config, "model_type", name)

#define ROUTER "ffn_gate_inp.weight"
#define WINDOW "attention.sliding_window"

enum { GATING_SIGMOID = 2, LONG_GEMMA3_CONTEXT = 131072, GEMMA3_27B_LAYERS = 62 };

static json_object *read_rope(metadata *self, rope_defaults defaults) {
    json_object *rope = PUT_OBJECT(self->config, "rope_parameters");
    gguf_read_rope(self, rope, defaults);
    return rope;
}

/* Names each layer by whether it has the tensor. */
static void list_kinds(metadata *self, const char *key, const char *name, const char *with,
                       const char *without) {
    json_object *list = PUT_ARRAY(self->config, key);
    for (int32_t i = 0; i < self->source->layers; i++)
        metadata_append(self, list,
                        json_object_new_string(metadata_layer_has(self, i, name) ? with : without));
}

static void list_layers(metadata *self, const char *key, bool with_experts) {
    json_object *list = PUT_ARRAY(self->config, key);
    for (int32_t i = 0; i < self->source->layers; i++)
        if (metadata_layer_has(self, i, ROUTER) == with_experts)
            metadata_append(self, list, json_object_new_int(i));
}

/* Returns an expert's width, or 0 if no layer has any. */
static int32_t read_experts(metadata *self, const char *chosen_key, const char *width_key) {
    int32_t width = metadata_tensor_size(self, "ffn_down_exps.weight", 0);
    metadata_find(self, "expert_count");
    if (!metadata_tensor(self, ROUTER))
        return 0;
    SET_SIZE("num_local_experts", metadata_need(self, "expert_count"));
    SET_SIZE(chosen_key, metadata_need(self, "expert_used_count"));
    SET_SIZE(width_key, width ? width : metadata_need(self, "expert_feed_forward_length"));
    return width;
}

/* ---- Llama and Mistral ----------------------------------------------------------------------- */

/* Returns whether there is one. */
static bool read_window(metadata *self) {
    int32_t window = metadata_size(self, WINDOW, 0);
    if (window)
        SET_SIZE("sliding_window", window);
    else
        metadata_put_null(self, "sliding_window");
    return window;
}

static void read_llama(metadata *self) {
    self->source->shuffle = PAIRS_MADE_ADJACENT;
    SET_BOOL("mlp_bias", metadata_tensor(self, "ffn_down.bias") != NULL);
    if (read_window(self))
        SET_FAMILY("mistral");
    if (metadata_size(self, "expert_count", 0))
        metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                      "%s.expert_count makes this a Mixtral, which is not supported",
                      self->architecture);
}

static void read_mistral3(metadata *self) {
    read_llama(self);
    json_object *rope = read_rope(self, (rope_defaults){0});
    double growth = metadata_number(self, "attention.temperature_scale",
                                    metadata_number(self, "rope.scaling_beta", 0));
    PUT_NUMBER(rope, "llama_4_scaling_beta", growth);
    SET_FAMILY(growth != 0 ? "ministral3" : "mistral");
}

static void read_llama4(metadata *self) {
    read_experts(self, "num_experts_per_tok", "intermediate_size");
    list_layers(self, "moe_layers", true);
    SET_SIZE("intermediate_size_mlp", metadata_size(self, "feed_forward_length", 1));
    SET_SIZE("attention_chunk_size", metadata_size(self, "attention.chunk_size", 8192));
    bool is_maverick = metadata_size(self, "expert_count", 0) == 128;
    SET_BOOL("use_qk_norm", metadata_bool(self, "use_qk_norm", !is_maverick));
    bool has_chunks = !metadata_find(self, WINDOW) || metadata_size(self, WINDOW, 0);
    int32_t kinds[GGUF_MAX_LAYERS];
    if (!has_chunks)
        metadata_put_null(self, "attention_chunk_size");
    if (metadata_find(self, WINDOW "_pattern"))
        gguf_read_window_pattern(self, "chunked_attention", 4, kinds);
    bool is_listed = metadata_layers(self, "attention.rope_pattern", kinds);
    json_object *rotates = PUT_ARRAY(self->config, "no_rope_layers");
    for (int32_t i = 0; i < self->source->layers; i++)
        metadata_append(self, rotates,
                        json_object_new_int(is_listed ? kinds[i] : !has_chunks || (i + 1) % 4));
}

/* ---- Gemma ----------------------------------------------------------------------------------- */

/* Returns the rotation of the layers that slide. */
static json_object *read_gemma(metadata *self, rope_defaults global, double soft_cap) {
    self->source->is_gemma = true;
    json_object *ropes = PUT_OBJECT(self->config, "rope_parameters");
    gguf_read_rope(self, PUT_OBJECT(ropes, "full_attention"), global);
    json_object *local = PUT_OBJECT(ropes, "sliding_attention");
    PUT_NUMBER(local, "rope_theta",
               metadata_number(self, "rope.freq_base_swa",
                               metadata_number(self, "rope.local.freq_base", 1e4)));
    if (soft_cap != 0)
        SET_NUMBER("final_logit_softcapping", soft_cap);
    return local;
}

/* Ollama's files leave out the scaling of the long models, which are those that see images, and
 * its first ones understate their context. They give the 1B a cap that it lacks. */
static void read_gemma3(metadata *self) {
    bool has_ollama_rope = metadata_find(self, "rope.global.freq_base");
    bool sees =
        metadata_find(self, "mm.tokens_per_image") || metadata_find(self, "vision.block_count");
    bool is_ollamas = sees || metadata_find(self, "rope.local.freq_base") ||
                      !metadata_find(self, "attention.layer_norm_rms_epsilon");
    int32_t context = MAX(metadata_need(self, "context_length"), sees ? LONG_GEMMA3_CONTEXT : 0);
    SET_SIZE("max_position_embeddings", context);
    bool is_long = context >= LONG_GEMMA3_CONTEXT;
    bool slides = read_window(self);
    double soft_cap = metadata_number(self, "final_logit_softcapping", 0);
    read_gemma(self, (rope_defaults){1e6, .factor = is_ollamas && is_long ? 8 : 0},
               has_ollama_rope && slides ? 0 : soft_cap);
    int32_t kinds[GGUF_MAX_LAYERS];
    if (slides)
        gguf_read_window_pattern(self, "sliding_attention", 6, kinds);
    else
        SET_SIZE("sliding_window_pattern", 1);
    SET_SIZE("query_pre_attn_scalar", self->source->layers == GEMMA3_27B_LAYERS
                                          ? metadata_need(self, "embedding_length") /
                                                metadata_need(self, "attention.head_count")
                                          : self->source->head_size);
    if (self->source->is_encoder) {
        SET_BOOL("use_bidirectional_attention", true);
        gguf_read_dense_modules(self);
    }
}

static void read_gemma4_heads(metadata *self, const int32_t *slides) {
    gguf_source *source = self->source;
    int32_t kv_heads[GGUF_MAX_LAYERS], local = 0, global = 0, last = source->layers - 1;
    metadata_require(self, "attention.head_count_kv");
    metadata_layers(self, "attention.head_count_kv", kv_heads);
    while (local < last && !slides[local])
        local++;
    while (global < last && slides[global])
        global++;
    if (slides[last])
        metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                      "gemma4." WINDOW "_pattern has the last layer slide, which is not supported");
    SET_SIZE("head_dim", metadata_size(self, "attention.key_length_swa", source->head_size));
    SET_SIZE("num_key_value_heads", kv_heads[local]);
    SET_BOOL("attention_k_eq_v", !metadata_layer_has(self, global, "attn_v.weight") &&
                                     !metadata_layer_has(self, global, "attn_qkv.weight"));
    char number[16];
    snprintf(number, sizeof number, "%d", global);
    json_object *own = PUT_OBJECT(PUT_OBJECT(self->config, "per_layer_config"), number);
    PUT_SIZE(own, "head_dim", source->head_size);
    PUT_SIZE(own, "num_key_value_heads", kv_heads[global]);
}

static void read_gemma4(metadata *self) {
    gguf_source *source = self->source;
    json_object *local =
        read_gemma(self, (rope_defaults){1e6}, metadata_number(self, "final_logit_softcapping", 0));
    int32_t size = metadata_size(self, "attention.key_length_swa", source->head_size);
    PUT_NUMBER(local, "partial_rotary_factor",
               (double)metadata_size(self, "rope.dimension_count_swa", size) / size);
    if (!metadata_layer_has(self, -1, "rope_freqs.weight"))
        metadata_fail(self, INGLE_ERROR_FORMAT,
                      "tensor rope_freqs.weight is missing" GGUF_MISCONVERTED);
    int32_t each[GGUF_MAX_LAYERS];
    read_window(self);
    gguf_read_window_pattern(self, "sliding_attention", 6, each);
    read_gemma4_heads(self, each);

    int32_t reusing = metadata_size(self, "attention.shared_kv_layers", 0);
    source->first_reusing = source->layers - reusing;
    SET_SIZE("num_kv_shared_layers", reusing);
    metadata_require(self, "feed_forward_length");
    metadata_layers(self, "feed_forward_length", each);
    SET_SIZE("intermediate_size", each[0]);
    SET_BOOL("use_double_wide_mlp", each[source->layers - 1] != each[0]);
    SET_BOOL("enable_moe_block", read_experts(self, "top_k_experts", "moe_intermediate_size"));
    SET_SIZE("hidden_size_per_layer_input",
             metadata_size(self, "embedding_length_per_layer_input", 0));
    const gguf_entry *table = gguf_parts_find(&source->parts, -1, "per_layer_token_embd.weight");
    if (table)
        SET_SIZE("vocab_size_per_layer_input", (int64_t)table->tensor->shape[1]);
}

/* ---- GLM ------------------------------------------------------------------------------------- */

/* The first files do not say that only half of a head turns. */
static void read_glm4(metadata *self) {
    json_object *rope = read_rope(self, (rope_defaults){.turned = self->source->head_size / 2});
    if (json_get(rope, "mrope_section")) {
        self->source->shuffle = PAIRS_MADE_HALVES;
        SET_FAMILY("glm4v");
    }
}

static void read_glm4_moe(metadata *self) {
    int32_t width = read_experts(self, "num_experts_per_tok", "moe_intermediate_size");
    list_kinds(self, "mlp_layer_types", ROUTER, "sparse", "dense");
    SET_SIZE("n_shared_experts",
             width ? metadata_tensor_size(self, "ffn_down_shexp.weight", 0) / width : 0);
    SET_SIZE("n_group", metadata_size(self, "expert_group_count", 1));
    SET_SIZE("topk_group", metadata_size(self, "expert_group_used_count", 1));
    SET_NUMBER("routed_scaling_factor", metadata_number(self, "expert_weights_scale", 1));
    SET_BOOL("norm_topk_prob", metadata_bool(self, "expert_weights_norm", false));
    SET_BOOL("use_qk_norm", metadata_tensor(self, "attn_q_norm.weight") != NULL);
    /* Only a sigmoid comes with biases for choosing. */
    int32_t usual = metadata_tensor(self, "exp_probs_b.bias") ? GATING_SIGMOID : 0;
    if (metadata_size(self, "expert_gating_func", usual) != GATING_SIGMOID && width)
        metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                      "%s.expert_gating_func is not a sigmoid; ingle runs this architecture as "
                      "GLM has it, and not as DeepSeek-V2 does",
                      self->architecture);
}

static void read_latent(metadata *self) {
    read_glm4_moe(self);
    int32_t whole = self->source->head_size, rotary = metadata_need(self, "rope.dimension_count");
    int32_t plain = metadata_tensor_size(self, "attn_k_b.weight", 0);
    int32_t values = metadata_tensor_size(self, "attn_v_b.weight", 1);
    int32_t query_rank = metadata_size(self, "attention.q_lora_rank", 0);
    SET_SIZE("qk_rope_head_dim", self->source->head_size = rotary);
    SET_SIZE("qk_nope_head_dim", plain ? plain : whole - rotary);
    SET_SIZE("v_head_dim", values ? values : metadata_need(self, "attention.value_length"));
    SET_SIZE("kv_lora_rank", metadata_need(self, "attention.kv_lora_rank"));
    if (query_rank)
        SET_SIZE("q_lora_rank", query_rank);
    else
        metadata_put_null(self, "q_lora_rank");
    json_object *rope = read_rope(self, (rope_defaults){0});
    if (json_get(rope, "mscale_all_dim")) { /* here a tenth of it is stored */
        double share = 10 * metadata_number(self, "rope.scaling.yarn_log_multiplier", 0);
        PUT_NUMBER(rope, "mscale", share);
        PUT_NUMBER(rope, "mscale_all_dim", share);
    }
}

/* ---- gpt-oss --------------------------------------------------------------------------------- */

static void read_gpt_oss(metadata *self) {
    int32_t kinds[GGUF_MAX_LAYERS];
    read_experts(self, "num_experts_per_tok", "intermediate_size");
    SET_SIZE("sliding_window", metadata_need(self, WINDOW));
    gguf_read_window_pattern(self, "sliding_attention", 2, kinds);
    json_object *rope = read_rope(self, (rope_defaults){150000, "yarn", .original_context = 4096});
    PUT_BOOL(rope, "truncate", metadata_bool(self, "rope.scaling.yarn_truncate", false));
}

static void read_ollama_gpt_oss(metadata *self) {
    read_gpt_oss(self);
    self->source->interleaves_experts = true;
}

/* ---- Qwen ------------------------------------------------------------------------------------ */

static void read_qwen_experts(metadata *self, bool normalizes) {
    read_experts(self, "num_experts_per_tok", "moe_intermediate_size");
    list_layers(self, "mlp_only_layers", false);
    SET_SIZE("shared_expert_intermediate_size",
             metadata_tensor_size(self, "ffn_down_shexp.weight", 0));
    SET_BOOL("norm_topk_prob", metadata_bool(self, "expert_weights_norm",
                                             metadata_bool(self, "norm_top_k_prob", normalizes)));
}

static void read_qwen2_moe(metadata *self) {
    read_qwen_experts(self, false);
    SET_BOOL("qkv_bias", json_object_get_boolean(json_get(self->config, "attention_bias")));
}

static void read_qwen3_moe(metadata *self) {
    read_qwen_experts(self, true);
}

static void read_delta_net(metadata *self) {
    gguf_source *source = self->source;
    list_kinds(self, "layer_types", "ssm_conv1d.weight", "linear_attention", "full_attention");
    source->key_heads = metadata_need(self, "ssm.group_count");
    source->value_heads = metadata_need(self, "ssm.time_step_rank");
    source->value_size = metadata_need(self, "ssm.inner_size") / source->value_heads;
    SET_SIZE("linear_num_key_heads", source->key_heads);
    SET_SIZE("linear_num_value_heads", source->value_heads);
    SET_SIZE("linear_value_head_dim", source->value_size);
    SET_SIZE("linear_key_head_dim", metadata_need(self, "ssm.state_size"));
    SET_SIZE("linear_conv_kernel_dim", metadata_need(self, "ssm.conv_kernel"));
}

static void read_qwen3_next(metadata *self) {
    read_delta_net(self);
    read_qwen3_moe(self);
}

static void read_qwen3_5(metadata *self) {
    gguf_source *source = self->source;
    read_delta_net(self);
    source->tiles_values = metadata_bool(self, "ssm.v_head_reordered", true) &&
                           source->key_heads > 1 && source->value_heads > source->key_heads;
}

static void read_qwen3_5_moe(metadata *self) {
    read_qwen3_5(self);
    read_qwen3_moe(self);
}

const gguf_architecture gguf_architectures[] = {
    {"bert", "bert", gguf_read_bert, true},
    {"chatglm", "glm"},
    {"deepseek2", "glm4_moe_lite", read_latent},
    {"gemma-embedding", "gemma3_text", read_gemma3, true},
    {"gemma3", "gemma3", read_gemma3},
    {"gemma4", "gemma4", read_gemma4},
    {"glm4", "glm4", read_glm4},
    {"glm4moe", "glm4_moe", read_glm4_moe},
    {"glm4moelite", "glm4_moe_lite", read_latent},
    {"gpt-oss", "gpt_oss", read_gpt_oss},
    {"gptoss", "gpt_oss", read_ollama_gpt_oss},
    {"llama", "llama", read_llama},
    {"llama4", "llama4", read_llama4},
    {"mistral3", "mistral", read_mistral3},
    {"modern-bert", "modernbert", gguf_read_modern_bert, true},
    {"nomic-bert", "nomic_bert", gguf_read_nomic_bert, true},
    {"qwen2", "qwen2"},
    {"qwen25vl", "qwen2_5_vl"},
    {"qwen2moe", "qwen2_moe", read_qwen2_moe},
    {"qwen2vl", "qwen2_vl"},
    {"qwen3", "qwen3"},
    {"qwen35", "qwen3_5", read_qwen3_5},
    {"qwen35moe", "qwen3_5_moe", read_qwen3_5_moe},
    {"qwen3moe", "qwen3_moe", read_qwen3_moe},
    {"qwen3next", "qwen3_next", read_qwen3_next},
    {"qwen3vl", "qwen3_vl"},
    {"qwen3vlmoe", "qwen3_vl_moe", read_qwen3_moe},
    {0},
};
