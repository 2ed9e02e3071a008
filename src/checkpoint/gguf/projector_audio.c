/* The audio encoders of llama.cpp's projectors: their settings, and their tensors' names. */
#include "checkpoint/gguf/projector_audio.h"

#include "base/memory.h"

/* ---- Settings -------------------------------------------------------------------------------- */

static void read_gemma4(metadata *self, json_object *tower) {
    json_object *channels = PUT_ARRAY(tower, "subsampling_conv_channels");
    metadata_append(self, channels,
                    json_object_new_int64(projector_size(self, "a.conv1d.0.norm.weight", 0)));
    metadata_append(self, channels,
                    json_object_new_int64(projector_size(self, "a.conv1d.1.norm.weight", 0)));
    PUT_SIZE(tower, "hidden_size", metadata_need(self, "audio.embedding_length"));
    PUT_SIZE(tower, "num_hidden_layers", metadata_need(self, "audio.block_count"));
    PUT_SIZE(tower, "num_attention_heads", metadata_need(self, "audio.attention.head_count"));
    PUT_SIZE(tower, "conv_kernel_size", projector_size(self, "a.blk.0.conv_dw.weight", 0));
    PUT_SIZE(tower, "output_proj_dims", projector_size(self, "a.pre_encode.out.weight", 1));
    PUT_BOOL(tower, "use_clipped_linears",
             projector_find(self->source, "a.blk.0.attn_q.input_min") != NULL);
}

static void read_gemma4_unified(metadata *self, json_object *tower) {
    PUT_SIZE(tower, "audio_embed_dim", projector_size(self, "mm.a.input_projection.weight", 0));
}

static void read_qwen3_omni(metadata *self, json_object *tower) {
    PUT_STRING(self->config, "model_type", "qwen3_omni_moe");
    PUT_SIZE(tower, "num_mel_bins", metadata_size(self, "audio.num_mel_bins", 128));
    PUT_SIZE(tower, "d_model", metadata_need(self, "audio.embedding_length"));
    PUT_SIZE(tower, "encoder_ffn_dim", projector_size(self, "a.blk.0.ffn_up.weight", 1));
    PUT_SIZE(tower, "encoder_layers", metadata_need(self, "audio.block_count"));
    PUT_SIZE(tower, "encoder_attention_heads", metadata_need(self, "audio.attention.head_count"));
    PUT_SIZE(tower, "downsample_hidden_size", projector_size(self, "a.conv2d.1.weight", 3));
    PUT_SIZE(tower, "output_dim", projector_size(self, "mm.a.mlp.2.weight", 1));
}

const char *projector_read_audio(metadata *self) {
    static const struct {
        const char *type;
        void (*read)(metadata *self, json_object *tower);
        const char *token;
    } families[] = {{"gemma4a", read_gemma4, "<|audio|>"},
                    {"gemma4ua", read_gemma4_unified, "<|audio|>"},
                    {"qwen3a", read_qwen3_omni, "<|audio_pad|>"}};
    const char *type = metadata_string(self, "audio.projector_type", "");
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (strcmp(type, families[i].type) == 0) {
            families[i].read(self, PUT_OBJECT(self->config, "audio_config"));
            return families[i].token;
        }
    return NULL;
}

/* ---- Names ----------------------------------------------------------------------------------- */

#define STEM "audio_tower.subsample_conv_projection."

const projector_name projector_audio_names[] = {
    {STEM "layer0.conv", "a.conv1d.0"},
    {STEM "layer0.norm", "a.conv1d.0.norm"},
    {STEM "layer1.conv", "a.conv1d.1"},
    {STEM "layer1.norm", "a.conv1d.1.norm"},
    {STEM "input_proj_linear", "a.input_projection"},
    {"audio_tower.output_proj", "a.pre_encode.out"},
    {"embed_audio.embedding_projection", "mm.a.input_projection"},

    {"audio_tower.conv2d1", "a.conv2d.1"},
    {"audio_tower.conv2d2", "a.conv2d.2"},
    {"audio_tower.conv2d3", "a.conv2d.3"},
    {"audio_tower.conv_out", "a.conv_out"},
    {"audio_tower.ln_post", "a.post_ln"},
    {"audio_tower.proj1", "mm.a.mlp.1"},
    {"audio_tower.proj2", "mm.a.mlp.2"},
    {0},
};

const projector_name projector_audio_layer_names[] = {
    {"q_proj", "attn_q"},
    {"k_proj", "attn_k"},
    {"v_proj", "attn_v"},

    {"post", "attn_out"},
    {"relative_k_proj", "attn_k_rel"},
    {"per_dim_scale", "per_dim_scale"},
    {"norm_pre_attn", "attn_pre_norm"},
    {"norm_post_attn", "attn_post_norm"},
    {"norm_out", "ln2"},
    {"feed_forward1.pre_layer_norm", "ffn_norm"},
    {"feed_forward1.ffw_layer_1", "ffn_up"},
    {"feed_forward1.ffw_layer_2", "ffn_down"},
    {"feed_forward1.post_layer_norm", "ffn_post_norm"},
    {"feed_forward2.pre_layer_norm", "ffn_norm_1"},
    {"feed_forward2.ffw_layer_1", "ffn_up_1"},
    {"feed_forward2.ffw_layer_2", "ffn_down_1"},
    {"feed_forward2.post_layer_norm", "ffn_post_norm_1"},
    {"lconv1d.pre_layer_norm", "conv_norm"},
    {"lconv1d.linear_start", "conv_pw1"},
    {"lconv1d.depthwise_conv1d", "conv_dw"},
    {"lconv1d.conv_norm", "norm_conv"},
    {"lconv1d.linear_end", "conv_pw2"},

    {"out_proj", "attn_out"},
    {"self_attn_layer_norm", "ln1"},
    {"final_layer_norm", "ln2"},
    {"fc1", "ffn_up"},
    {"fc2", "ffn_down"},
    {0},
};
