#include "checkpoint/gguf/ollama_encoder.h"

#include "base/memory.h"

#include <stdio.h>
#include <string.h>

const char *ollama_encoder_type(const gguf_source *model) {
    static const struct {
        const char *architecture, *type;
    } types[] = {
        {"gemma3", "gemma3"},
        {"gemma4", "gemma4v"},
        {"llama4", "llama4"},
        {"mistral3", "pixtral"},
        {"qwen25vl", "qwen2.5vl_merger"},
        {"qwen35", "qwen3vl_merger"},
        {"qwen35moe", "qwen3vl_merger"},
        {"qwen3vl", "qwen3vl_merger"},
        {"qwen3vlmoe", "qwen3vl_merger"},
    };
    const char *architecture = "";
    gguf_get_string(model->parts.files, "general.architecture", &architecture, NULL);
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(types[i].architecture, architecture) == 0 &&
            gguf_parts_find(&model->parts, -1, "v.blk.0.attn_q.weight"))
            return types[i].type;
    return NULL;
}

/* A part of llama.cpp's name, and what some family has in its place. */
static const struct {
    const char *usual, *own;
} spellings[] = {
    {".attn_out.", ".attn_output."},
    {".fc1.", ".linear_fc1."},
    {".fc2.", ".linear_fc2."},
    {".ffn_down.", ".mlp.fc2."},
    {".ffn_down.", ".mlp.linear_fc2."},
    {".ffn_up.", ".mlp.fc1."},
    {".ffn_up.", ".mlp.linear_fc1."},
    {".ln1.", ".attn_norm."},
    {".ln1.", ".layer_norm1."},
    {".ln1.", ".norm1."},
    {".ln2.", ".ffn_norm."},
    {".ln2.", ".layer_norm2."},
    {".ln2.", ".norm2."},
    {"mm.0.", "v.merger.linear_fc1."},
    {"mm.0.", "v.merger.mlp.0."},
    {"mm.1.", "mm.linear_1."},
    {"mm.2.", "mm.linear_2."},
    {"mm.2.", "v.merger.linear_fc2."},
    {"mm.2.", "v.merger.mlp.2."},
    {"mm.input_norm.", "mm.norm."},
    {"mm.input_projection.", "mm.mm_input_projection."},
    {"mm.model.mlp.1.", "v.vision_adapter.mlp.fc1."},
    {"mm.model.mlp.2.", "v.vision_adapter.mlp.fc2."},
    {"mm.patch_merger.", "mm.patch_merger.merging_layer."},
    {"mm.soft_emb_norm.", "mm.mm_soft_emb_norm."},
    {"v.class_embd", "v.class_embedding"},
    {"v.patch_embd.", "v.patch_conv."},
    {"v.patch_embd.", "v.patch_embd_0."},
    {"v.patch_embd.", "v.patch_embedding."},
    {"v.patch_embd.weight.1", "v.patch_embd_1.weight"},
    {"v.position_embd.", "v.pos_embed."},
    {"v.position_embd.", "v.position_embedding."},
    {"v.position_embd.weight", "v.positional_embedding_vlm"},
    {"v.post_ln.", "v.layernorm_post."},
    {"v.post_ln.", "v.merger.ln_q."},
    {"v.post_ln.", "v.merger.norm."},
    {"v.post_ln.", "v.post_layernorm."},
    {"v.pre_ln.", "v.encoder_norm."},
    {"v.pre_ln.", "v.layernorm_pre."},
};

gguf_entry *projector_find(const gguf_source *self, const char *name) {
    gguf_entry *found = gguf_parts_find(&self->parts, -1, name);
    for (size_t i = 0; self->is_within_model && !found && i < COUNT_OF(spellings); i++) {
        const char *part = strstr(name, spellings[i].usual);
        if (!part)
            continue;
        char own[256];
        snprintf(own, sizeof own, "%.*s%s%s", (int)(part - name), name, spellings[i].own,
                 part + strlen(spellings[i].usual));
        found = gguf_parts_find(&self->parts, -1, own);
    }
    return found;
}

static size_t stack_scratch_bytes(const weight *matrix) {
    const weight *const *parts = matrix->packed;
    return weight_scratch_bytes(parts[0]) + weight_scratch_bytes(parts[1]) +
           weight_scratch_bytes(parts[2]);
}

static void read_stack(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    const weight *const *parts = matrix->packed;
    weight_read_floats(parts[row / parts[0]->rows], row % parts[0]->rows, scratch,
                       (float *)(void *)draft.values);
}

static void forget_stack(const weight *matrix, int32_t first, int32_t count) {
    const weight *const *parts = matrix->packed;
    for (int32_t i = 0, each = parts[0]->rows; i < 3; i++) {
        int32_t start = MAX(first - i * each, 0), end = MIN(first + count - i * each, each);
        if (start < end)
            weight_forget_rows(parts[i], start, end - start);
    }
}

const weight *ollama_encoder_stack(checkpoint *source, const weight *const parts[3]) {
    static const weight_packing packing = {stack_scratch_bytes, read_stack, forget_stack};
    const weight **kept = checkpoint_allocate(source, 3, sizeof(const weight *));
    weight *made = checkpoint_allocate(source, 1, sizeof *made);
    if (!kept || !made)
        return NULL;
    for (size_t i = 0; i < 3; i++)
        kept[i] = parts[i];
    *made = (weight){parts[0]->name,  3 * parts[0]->rows,  parts[0]->columns,           {FLOAT_F32},
                     WEIGHT_REPACKED, .packing = &packing, .packed = (const void *)kept};
    return made;
}
