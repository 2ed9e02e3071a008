/* DFlash: a few Qwen3 layers that fill in a block of mask tokens in one pass. Each layer's keys and
 * values for the text before it come from one projection of the outputs of some of the model's
 * layers. The layouts are z-lab's, that of `speculators`, and transformers' for Muse. */
#include "base/memory.h"
#include "checkpoint/names.h"
#include "models/blocks.h"
#include "models/heads/head.h"

static const decoder_sizes defaults = {.hidden = 2560,
                                       .intermediate = 9728,
                                       .layers = 5,
                                       .heads = 32,
                                       .kv_heads = 8,
                                       .head_size = 128,
                                       .context = 262144,
                                       .theta = 1e7};

/* The section that has a key. */
static config holder_of(const checkpoint *source, const char *key) {
    config inner = config_section(source->root, "dflash_config");
    return config_has(inner, key) ? inner : source->root;
}

void dflash_read_taps(head_builder *self, const builder *model) {
    bool names_inputs = config_has(self->source->root, "aux_hidden_state_layer_ids");
    const char *key = names_inputs ? "aux_hidden_state_layer_ids" : "target_layer_ids";
    head_read_taps(self, model, holder_of(self->source, key), key, !names_inputs);
}

/* Its successors have its settings, and more tensors. */
static void refuse_others(checkpoint *source) {
    static const char *const known[] = {"self_attn.",   "mlp.",    "layernorm.", "norm", "fc.",
                                        "embed_tokens", "lm_head", "d2t",        "t2d"};
    for (size_t at = 0; at < source->tensors.count; at++) {
        const char *name = source->tensors.tensors[at].name;
        size_t i = 0;
        while (i < COUNT_OF(known) && !strstr(name, known[i]))
            i++;
        if (i == COUNT_OF(known) || strstr(name, "sink"))
            fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                      "DFlash has no tensor %.200s, and ingle does not run its variants, such as "
                      "DFlash2 and DSpark",
                      name);
    }
}

/* Whether the block's attention is causal, in the layers that see everything and those that slide.
 */
typedef struct causality {
    bool full, sliding;
} causality;

/* Unless a setting speaks for all layers, those that slide were trained causally, but for Muse's.
 */
static causality read_causality(checkpoint *source, bool is_muse) {
    config root = source->root, inner = holder_of(source, "causal");
    bool sliding = !config_bool(root, "sliding_window_non_causal", is_muse);
    causality result = {config_bool(inner, "causal", config_bool(root, "is_causal", false)),
                        config_bool(inner, "causal", config_bool(root, "is_causal", sliding))};
    json_object_object_del(source->json, "is_causal"); /* which no decoder may deny */
    return result;
}

static void read_settings(builder *build, const builder *model) {
    checkpoint *source = build->source;
    config root = source->root, layer = config_section(root, "transformer_layer_config");
    build->config = layer.object ? layer : root;
    decoder_sizes usual = defaults;
    usual.vocab = model->sizes.vocab;
    build_read_sizes(build, usual);
    head_expect(build, "hidden size", build->sizes.hidden, model->sizes.hidden);
    refuse_others(source);
    if (config_bool(root, "sample_from_anchor", false))
        config_refuse(root, "sample_from_anchor", "ingle runs DFlash without it");
    config_require(holder_of(source, "mask_token_id"), "mask_token_id");
    build->drafter->traits = (draft_head_traits){
        "dflash", .fills = true,
        .block = config_int(holder_of(source, "block_size"), "block_size", 16, 2, HEAD_MAX_BLOCK),
        .mask_token = config_int(holder_of(source, "mask_token_id"), "mask_token_id", 0, 0,
                                 model->sizes.vocab - 1)};
}

void dflash_build(builder *model) {
    head_builder *self = model->drafter;
    builder own = head_start(model), *build = &own;
    checkpoint *source = build->source;
    bool is_muse =
        strcmp(config_string(source->root, "model_type", ""), "muse_glimmer_assistant") == 0;
    causality causal = read_causality(source, is_muse);
    read_settings(build, model);
    attention_block attention = {.rope = build_read_rope(build), .head_norms = HEADS_WITH_GAINS};
    attention.input_bias = attention.output_bias =
        config_bool(build->config, "attention_bias", false);
    int32_t hidden = build->sizes.hidden;

    self->carried = build_matmul(
        build, self->tapped,
        build_linear(build, is_muse ? "encoder.fc" : "fc", hidden, self->tapped.width, false));
    build_add_norm(
        build, self->carried, self->carried,
        build_read_norm(build, is_muse ? "encoder.output_norm_enc" : "hidden_norm", hidden));
    self->context = build_buffer(build, hidden);

    build->code->part = PART_DRAFT;
    op embed = self->embed;
    embed.output = build->residual = build_buffer(build, hidden);
    program_add(build->code, embed);
    for (build->layer = 0; build->layer < build->sizes.layers && checkpoint_ok(source);
         build->layer++) {
        int32_t window = build_read_sliding_window(build, is_muse);
        bool is_causal = window ? causal.sliding : causal.full;
        attention.attend.mask = is_causal ? MASK_CAUSAL : MASK_THROUGH_SPAN;
        attention.attend.sliding_window = window + (window && window < INT32_MAX && is_muse);
        int32_t cache = build_attention(build, build_norm(build, "input_layernorm"), &attention);
        if (!build->code->failed) /* or the model would resume only where that window is cached */
            build->code->caches[cache].sliding_window = 0;
        build_gated_mlp(build, build_norm(build, "post_attention_layernorm"), (mlp_block){0});
    }
    build->layer = -1;
    int32_t rows =
        config_int(source->root, "draft_vocab_size", model->sizes.vocab, 1, BUILD_MAX_VOCAB);
    if (rows == model->sizes.vocab)
        head_sample_shared(build, build_norm(build, "norm"));
    else
        head_sample_own(build, build_norm(build, "norm"), HEAD, rows);
}
