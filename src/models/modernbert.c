/* ModernBERT: LayerNorm before each block, RoPE, a gated MLP, and two layers that see only near
 * tokens to each that sees all. */
#include "models/encoding.h"
#include "models/families.h"

#define WORDS "embeddings.tok_embeddings"

static const decoder_sizes defaults = {.vocab = 50368,
                                       .hidden = 768,
                                       .intermediate = 1152,
                                       .layers = 22,
                                       .heads = 12,
                                       .context = 8192,
                                       .epsilon = 1e-5};

static op_rope read_rope(builder *build, const char *kind, const char *theta_key, double theta) {
    config settings = build->config, ropes = config_section(settings, "rope_parameters");
    return build_read_rope_from(build, (rope_source){config_section(ropes, kind),
                                                     config_section(settings, "rope_scaling"),
                                                     theta_key, theta});
}

static void add_classifier(builder *build, bool norm_bias) {
    config settings = build->config;
    readout *head = &build->reading->head;
    activation_kind function = build_read_activation(settings, "classifier_activation", "gelu");
    const char *pooling = config_string(settings, "classifier_pooling", "cls");
    if (function != ACTIVATION_GELU_ERF && function != ACTIVATION_SILU)
        config_refuse(settings, "classifier_activation", "ingle runs it with gelu or silu");
    if (strcmp(pooling, "cls") != 0 && strcmp(pooling, "mean") != 0)
        config_refuse(settings, "classifier_pooling", "it must be cls or mean");
    encoding_leave(build);
    readout_add_linear(head, build->source, "head.dense", build->sizes.hidden,
                       config_bool(settings, "classifier_bias", false));
    readout_add(head, build->source,
                (readout_step){function == ACTIVATION_SILU ? READOUT_SILU : READOUT_GELU});
    readout_add_layer_norm(head, build->source, "head.norm", norm_bias, build->sizes.epsilon);
    encoding_add_labels(build, "classifier", true,
                        *pooling == 'c' ? CLASSIFIES_FIRST : CLASSIFIES_MEAN);
}

void modernbert_build(builder *build) {
    config settings = build->config;
    encoding_read_sizes(build, defaults, "norm_eps");
    int32_t hidden = build->sizes.hidden, width = build->sizes.intermediate;
    op_rope global = read_rope(build, "full_attention", "global_rope_theta", 160000);
    op_rope local = read_rope(build, "sliding_attention", "local_rope_theta", 10000);
    int32_t period = config_int(settings, "global_attn_every_n_layers", 3, 1, INT32_MAX);
    int32_t radius = config_int(settings, "local_attention", 128, 2, INT32_MAX) / 2;
    activation_kind function = build_read_activation(settings, "hidden_activation", "gelu");
    bool norm_bias = config_bool(settings, "norm_bias", false);
    bool attention_bias = config_bool(settings, "attention_bias", false);
    bool mlp_bias = config_bool(settings, "mlp_bias", false);

    encoding_enter(build, (const char *const[]){"", NULL}, WORDS ".weight");
    encoding_embed(build, WORDS);
    encoding_layer_norm(build, build->residual, build->residual, "embeddings.norm", norm_bias);
    while (build_next_layer(build)) {
        bool is_local = build_read_kind(build, ATTENTION_KINDS("sliding_attention"), build->layer,
                                        build->layer % period);
        view input = build->residual;
        if (build->layer > 0)
            input = encoding_layer_norm(build, input, build_buffer(build, hidden), "attn_norm",
                                        norm_bias);
        op_matmul heads = {
            {build_linear(build, NAME("attn.Wqkv"), 3 * hidden, hidden, attention_bias)}, 1};
        encoding_attend(build, input, heads, is_local ? local : global,
                        (op_attend){.radius = is_local ? radius : 0},
                        build_linear(build, NAME("attn.Wo"), hidden, hidden, attention_bias));
        input = encoding_layer_norm(build, build->residual, build_buffer(build, hidden), "mlp_norm",
                                    norm_bias);
        matmul_part both = build_linear(build, NAME("mlp.Wi"), 2 * width, hidden, mlp_bias);
        view inner =
            build_gated(build, input, build_pick(build, both, (row_pattern){width, 2 * width}),
                        build_pick(build, both, (row_pattern){width, 2 * width, width}), function);
        build_add_matmul(build, inner, build_linear(build, NAME("mlp.Wo"), hidden, width, mlp_bias),
                         NULL);
    }
    encoding_layer_norm(build, build->residual, build->residual, "final_norm", norm_bias);
    encoding_export(build);
    if (encoding_classifies(settings.object))
        add_classifier(build, norm_bias);
}
