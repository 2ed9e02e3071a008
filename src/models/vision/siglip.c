/* SigLIP: a plain pre-norm vision transformer with a learned embedding for each place. */
#include "models/vision/tower.h"

int32_t siglip_read_side(const tower *self, int32_t patch_size) {
    config settings = self->build.config;
    patch_size = config_int(settings, "patch_size", patch_size, 1, PROCESSOR_MAX_SIDE);
    return config_int(settings, "image_size", 224, patch_size, PROCESSOR_MAX_SIDE) / patch_size;
}

view siglip_build(tower *self, decoder_sizes defaults) {
    builder *build = &self->build;
    tower_read_sizes(self, defaults, "hidden_size");
    double epsilon = config_number(build->config, "layer_norm_eps", 1e-6, 0, 1);
    build->sizes.epsilon = epsilon;
    activation_kind function =
        build_read_activation(build->config, "hidden_act", "gelu_pytorch_tanh");
    vit_attention attention = {"self_attn", "out_proj", .input_bias = true, .output_bias = true};
    int32_t side = siglip_read_side(self, self->processor->patch);
    const weight *table = tower_tensor(self, "embeddings.position_embedding",
                                       SHAPE(side * side, build->sizes.hidden));

    tower_begin(self, (position_table){POSITIONS_NEAREST, table, side});
    tower_embed(self, tower_patch_kernel(self, "embeddings.patch_embedding", 0, true));
    build->layers_name = "encoder.layers";
    while (build_next_layer(build)) {
        tower_attention(self, tower_layer_norm(self, build->residual, "layer_norm1", epsilon),
                        &attention);
        tower_mlp(self, tower_layer_norm(self, build->residual, "layer_norm2", epsilon), "mlp.fc1",
                  "mlp.fc2", function);
    }
    return tower_layer_norm(self, build->residual, "post_layernorm", epsilon);
}
