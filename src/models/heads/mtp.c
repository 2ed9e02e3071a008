/* Multi-token prediction: one more of the model's own layers, whose input is a projection of the
 * next token's embedding and the last hidden state. The embedding and the head are the model's. */
#include "base/memory.h"
#include "checkpoint/names.h"
#include "models/heads/head.h"

#include <stdio.h>

typedef struct mtp_names {
    const char *root; /* NULL: that of the layer past the model's last */
    const char *embedding_norm, *hidden_norm, *projection, *layer, *norm;
} mtp_names;

#define QWEN_NAMES "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "layers.0.", "norm"

static const mtp_names all_names[] = {
    {"mtp.", QWEN_NAMES},
    {"language_model.mtp.", QWEN_NAMES},
    {NULL, "enorm", "hnorm", "eh_proj", "", "shared_head.norm"}, /* GLM's, and all in GGUF */
    /* As mlx-vlm splits them off. */
    {"", QWEN_NAMES},
    {"model.", "enorm", "hnorm", "eh_proj", "mtp_block.", "shared_head_norm"},
};

bool mtp_find(head_builder *self, checkpoint *source, int32_t layers) {
    char numbered[32], sign[CHECKPOINT_NAME_BYTES];
    snprintf(numbered, sizeof numbered, "layers.%d.", layers);
    for (const mtp_names *names = all_names; names < all_names + COUNT_OF(all_names); names++) {
        snprintf(sign, sizeof sign, "%s.weight", names->hidden_norm);
        const char *roots[] = {names->root ? names->root : numbered, NULL};
        const char *root = names_find_root(source, roots, sign);
        source->root_name = source->mlx_root_name = root;
        self->names = names;
        if (root)
            return true;
    }
    return false;
}

static void normalize(builder *build, const char *module, view part) {
    build_add_norm(build, part, part, build_read_norm(build, module, part.width));
}

bool mtp_begin(builder *model, builder *own, float gain_offset) {
    head_builder *self = model->drafter;
    if (!self || self->kind != HEAD_MTP || !self->carried.width || !checkpoint_ok(model->source))
        return false;
    checkpoint *source = self->source;
    if (!mtp_find(self, source, model->sizes.layers)) {
        fault_set(&source->fault, INGLE_ERROR_ARGUMENT,
                  "it has no MTP layer for a model of %d layers: no tensor is named "
                  "mtp.pre_fc_norm_hidden.weight, or has \"hnorm\" in layer %d",
                  model->sizes.layers, model->sizes.layers);
        return false;
    }
    const mtp_names *names = self->names;
    builder *build = own;
    *build = head_start(model);
    build->config = model->config;
    build->root_name = source->root_name;
    /* MLX's files hold the gains with their offsets. */
    bool has_offsets = source->tensors.is_mlx || !*source->root_name;
    build->gain_offset = self->is_borrowed ? model->gain_offset : has_offsets ? 0 : gain_offset;
    source->mlx_adds_offsets = true;
    self->traits = (draft_head_traits){"mtp", .fills = true};

    int32_t hidden = build->sizes.hidden;
    view both = head_join(build, self->embed);
    normalize(build, names->embedding_norm, view_slice(both, 0, hidden));
    normalize(build, names->hidden_norm, view_slice(both, hidden, hidden));
    build->residual = build_matmul(
        build, both, build_linear(build, NAME("%s", names->projection), hidden, 2 * hidden, false));
    local_name *layer = BUILD_ARRAY(build, 1, local_name);
    if (layer) {
        *layer = build_name(build, "%s", names->layer);
        build->root_name = layer->text;
    }
    return true;
}

void mtp_end(builder *build) {
    const head_builder *self = build->drafter;
    build->root_name = build->source->root_name;
    build_add_norm(build, build->residual, self->carried,
                   build_read_norm(build, self->names->norm, build->sizes.hidden));
    head_sample_shared(build, self->carried);
}
