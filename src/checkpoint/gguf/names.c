#include "checkpoint/gguf/names.h"

#include "base/memory.h"
#include "checkpoint/gguf/projector.h"

#include <stdio.h>

/* The families' other words for a module. The first row that matches applies. */
static const struct {
    const char *start, *usual;
} synonyms[] = {
    {"mlp.switch_mlp.", "mlp.experts."},
    {"experts.switch_glu.", "mlp.experts."},
    {"mlp.shared_experts.", "mlp.shared_expert."},
    {"feed_forward.router.", "mlp.gate."},
    {"mlp.router.", "mlp.gate."},
    {"router.proj.", "mlp.gate."},
    {"feed_forward.", "mlp."},
};

typedef struct name_row {
    const char *ours, *stored; /* ".weight" or ".bias" may follow both */
    stored_way way;
    row_share share;
} name_row;

/* Of the rows for a name, the first whose tensor is there applies. */
static const name_row outer_rows[] = {
    {"embed_tokens", "token_embd"},
    {"norm", "output_norm"},
    {"lm_head", "output"},
    {"embed_tokens_per_layer", "per_layer_token_embd"},
    {"per_layer_model_projection", "per_layer_model_proj"},
    {"per_layer_projection_norm", "per_layer_proj_norm"},

    {"embeddings.word_embeddings", "token_embd"},
    {"embeddings.tok_embeddings", "token_embd"},
    {"embeddings.position_embeddings", "position_embd"},
    {"embeddings.token_type_embeddings", "token_types"},
    {"embeddings.LayerNorm", "token_embd_norm"},
    {"embeddings.norm", "token_embd_norm"},
    {"emb_ln", "token_embd_norm"},
    {"final_norm", "output_norm"},
    {"pooler.dense", "cls"},
    {"head.dense", "cls"},
    {"head.norm", "cls.norm"},
    {"classifier", "cls.output"},
    {"score", "cls.output"},
    {"dense_module_0", "dense_2"},
    {"dense_module_0", "dense.0"},
    {"dense_module_1", "dense_3"},
    {"dense_module_1", "dense.1"},
    {0},
};

static const name_row gemma_rows[] = {
    {"post_attention_layernorm", "post_attention_norm"},
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"router.scale", "ffn_gate_inp.scale"},
    {"router.per_expert_scale", "ffn_down_exps.scale", STORED_UNLESS_ONES},
    {"router.per_expert_scale", "ffn_gate_inp.per_expert_scale"},
    {"layer_scalar", "layer_output_scale.weight", STORED_UNLESS_ONES},
    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"post_per_layer_input_norm", "post_norm"},
    {0},
};

/* BERT's, Nomic's and ModernBERT's. */
static const name_row encoder_rows[] = {
    {"attention.self.query", "attn_q"},
    {"attention.self.key", "attn_k"},
    {"attention.self.value", "attn_v"},
    {"attention.self.query", "attn_qkv", STORED_PLAINLY, FIRST_ROWS},
    {"attention.self.key", "attn_qkv", STORED_PLAINLY, MIDDLE_ROWS},
    {"attention.self.value", "attn_qkv", STORED_PLAINLY, LAST_ROWS},
    {"attention.output.dense", "attn_output"},
    {"attention.output.LayerNorm", "attn_output_norm"},
    {"intermediate.dense", "ffn_up"},
    {"output.dense", "ffn_down"},
    {"output.LayerNorm", "layer_output_norm"},

    {"attn.Wqkv", "attn_qkv"},
    {"attn.out_proj", "attn_output"},
    {"norm1", "attn_output_norm"},
    {"mlp.fc11", "ffn_up"},
    {"mlp.fc12", "ffn_gate"},
    {"mlp.fc2", "ffn_down"},
    {"norm2", "layer_output_norm"},

    {"attn_norm", "attn_norm"},
    {"attn.Wo", "attn_output"},
    {"mlp_norm", "ffn_norm"},
    {"mlp.Wi", "ffn_up"},
    {"mlp.Wo", "ffn_down"},
    {0},
};

static const name_row layer_rows[] = {
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"post_attention_layernorm", "post_attention_norm"},
    {"post_self_attn_layernorm", "post_attention_norm"},
    {"post_mlp_layernorm", "post_ffw_norm"},

    {"self_attn.q_proj", "attn_q", STORED_BY_HEAD},
    {"self_attn.k_proj", "attn_k", STORED_BY_HEAD},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.q_proj", "attn_qkv", STORED_BY_HEAD, FIRST_ROWS},
    {"self_attn.k_proj", "attn_qkv", STORED_BY_HEAD, MIDDLE_ROWS},
    {"self_attn.v_proj", "attn_qkv", STORED_PLAINLY, LAST_ROWS},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.o_proj", "attn_out"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.sinks", "attn_sinks.weight"},
    {"self_attn.sinks", "attn_sinks"},

    {"self_attn.q_a_proj", "attn_q_a"},
    {"self_attn.q_a_layernorm", "attn_q_a_norm"},
    {"self_attn.q_b_proj", "attn_q_b"},
    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
    {"self_attn.kv_b_proj", "attn_kv_b"},
    {"self_attn.embed_q", "attn_k_b"},
    {"self_attn.unembed_out", "attn_v_b"},

    {"linear_attn.in_proj_qkv", "attn_qkv", STORED_VALUES},
    {"linear_attn.in_proj_z", "attn_gate", STORED_VALUES},
    {"linear_attn.in_proj_qkv", "attn_qkv_gate", STORED_VALUES, FIRST_ROWS},
    {"linear_attn.in_proj_z", "attn_qkv_gate", STORED_VALUES, LAST_ROWS},
    {"linear_attn.in_proj_b", "ssm_beta", STORED_VALUE_HEADS},
    {"linear_attn.in_proj_a", "ssm_alpha", STORED_VALUE_HEADS},
    {"linear_attn.in_proj_b", "ssm_beta_alpha", STORED_VALUE_HEADS, FIRST_ROWS},
    {"linear_attn.in_proj_a", "ssm_beta_alpha", STORED_VALUE_HEADS, LAST_ROWS},
    {"linear_attn.in_proj_qkvz", "ssm_in"},
    {"linear_attn.in_proj_ba", "ssm_ba"},
    {"linear_attn.conv1d", "ssm_conv1d", STORED_VALUES},
    {"linear_attn.A_log", "ssm_a", STORED_RATES},
    {"linear_attn.dt_bias", "ssm_dt.bias", STORED_VALUE_HEADS},
    {"linear_attn.dt_bias", "ssm_dt", STORED_VALUE_HEADS},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out", STORED_VALUE_INPUTS},

    {"enorm", "nextn.enorm"},
    {"hnorm", "nextn.hnorm"},
    {"eh_proj", "nextn.eh_proj"},
    {"shared_head.norm", "nextn.shared_head_norm"},

    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},

    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"mlp.experts.gate_proj", "ffn_gate_exps"},
    {"mlp.experts.up_proj", "ffn_up_exps"},
    {"mlp.experts.gate_proj", "ffn_gate_up_exps", STORED_BY_EXPERT, FIRST_ROWS},
    {"mlp.experts.up_proj", "ffn_gate_up_exps", STORED_BY_EXPERT, LAST_ROWS},
    {"mlp.experts.down_proj", "ffn_down_exps"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {0},
};

/* Returns whether any row is for the name. */
static bool search(const gguf_source *self, const name_row *rows, const char *name,
                   gguf_origin *found) {
    bool is_known = false;
    for (const name_row *row = rows; row->ours && !found->entry; row++) {
        const char *end = string_starts_with(name, row->ours) ? name + strlen(row->ours) : "?";
        if (*end && strcmp(end, ".weight") != 0 && strcmp(end, ".bias") != 0)
            continue;
        gguf_origin next = {NULL, row->share, row->way, found->layer};
        snprintf(next.name, sizeof next.name, "%s%s", row->stored, end);
        next.entry = gguf_parts_find(&self->parts, next.layer, next.name);
        if (next.entry || !is_known)
            *found = next;
        is_known = true;
    }
    return is_known;
}

gguf_origin gguf_find_origin(const gguf_source *self, const char *name) {
    gguf_origin found = {.layer = -1};
    if (string_starts_with(name, "encoder.layer"))
        name += strlen("encoder.");
    if (string_starts_with(name, "layers.") || string_starts_with(name, "layer.")) {
        char *end;
        found.layer = (int32_t)strtol(strchr(name, '.') + 1, &end, 10);
        name = end + 1;
    }
    size_t i = 0;
    while (i < COUNT_OF(synonyms) && !string_starts_with(name, synonyms[i].start))
        i++;
    char usual[CHECKPOINT_NAME_BYTES];
    snprintf(usual, sizeof usual, "%s%s", i < COUNT_OF(synonyms) ? synonyms[i].usual : "",
             name + (i < COUNT_OF(synonyms) ? strlen(synonyms[i].start) : 0));
    memcpy(found.name, usual, sizeof usual);
    if (found.layer < 0)
        search(self, outer_rows, usual, &found);
    else if (self->is_encoder && !self->is_gemma)
        search(self, encoder_rows, usual, &found);
    else if (!self->is_gemma || !search(self, gemma_rows, usual, &found))
        search(self, layer_rows, usual, &found);
    return found;
}

bool gguf_source_has(const gguf_source *self, const char *name) {
    return self->is_projector ? projector_has(self, name)
                              : gguf_find_origin(self, name).entry != NULL;
}
