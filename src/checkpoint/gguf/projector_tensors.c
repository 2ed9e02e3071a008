/* Which tensors of a projector hold each of Hugging Face's, and undoing what conversion did. */
#include "checkpoint/gguf/projector.h"

#include "base/memory.h"
#include "checkpoint/ggml.h"
#include "checkpoint/gguf/projector_audio.h"
#include "checkpoint/names.h"
#include "checkpoint/views.h"

#include <stdio.h>

/* No two families give one name to different things, so roots and families can be ignored. Of the
 * rows for a name, the first whose tensor is there applies. */
static const char *const roots[] = {
    "vision_tower.vision_model.", "vision_tower.", "vision_model.", "vision_embedder.",
    "multi_modal_projector.",     "embed_vision.", "connector.",    NULL};
static const char *const layer_lists[] = {"encoder.layers.", "transformer.layers.", "model.layers.",
                                          "blocks.", NULL};

static const projector_name outer_rows[] = {
    {"embeddings.patch_embedding", "v.patch_embd"},
    {"patch_conv", "v.patch_embd"},
    {"patch_embedding", "v.patch_embd"},
    {"patch_embed.proj", "v.patch_embed"}, /* Ollama's, which is whole */
    {"patch_embed.proj.bias", "v.patch_embd.bias"},
    {"patch_embed.proj", "v.patch_embd", IN_FRAMES},
    {"patch_embedder.input_proj", "v.patch_embd", PLANAR},
    {"patch_dense.bias", "v.patch_embd.bias"},
    {"patch_dense", "v.patch_embd", PLANAR},
    {"patch_ln1", "v.patch_norm.1", PLANAR},
    {"patch_ln2", "v.patch_norm.2"},
    {"pos_norm", "v.patch_norm.3"},
    {"post_conv_layernorm", "v.norm_embd"},
    {"class_embedding", "v.class_embd"},

    {"embeddings.position_embedding", "v.position_embd"},
    {"patch_embedder.position_embedding_table", "v.position_embd"},
    {"pos_embed", "v.position_embd"},
    {"pos_embedding", "v.position_embd", BY_AXIS},
    {"positional_embedding_vlm", "v.position_embd"},

    {"layernorm_pre", "v.pre_ln"},
    {"ln_pre", "v.pre_ln"},
    {"layernorm_post", "v.post_ln"},
    {"post_layernorm", "v.post_ln"},
    {"merger.ln_q", "v.post_ln"},
    {"std_bias", "v.std_bias"},
    {"std_scale", "v.std_scale"},

    {"downsample", "mm.patch_merger"},
    {"embedding_projection", "mm.input_projection"},
    {"linear_1", "mm.1"},
    {"linear_1", "mm.model.fc"},
    {"linear_2", "mm.2"},
    {"merger.down_proj", "mm.down"},
    {"merger.gate_proj", "mm.gate"},
    {"merger.mlp.0", "mm.0"},
    {"merger.mlp.2", "mm.2"},
    {"merger.post_projection_norm", "mm.post_norm"},
    {"merger.proj", "mm.model.fc"},
    {"merger.up_proj", "mm.up"},
    {"mm_input_projection_weight", "mm.input_projection"},
    {"mm_soft_emb_norm", "mm.soft_emb_norm"},
    {"modality_projection.proj", "mm.model.fc"},
    {"norm", "mm.input_norm"},
    {"patch_merger.merging_layer", "mm.patch_merger"},
    {"vision_adapter.mlp.fc1", "mm.model.mlp.1"},
    {"vision_adapter.mlp.fc2", "mm.model.mlp.2"},
    {0},
};

/* These leave out the modules of attention and of the MLP. */
static const projector_name layer_rows[] = {
    {"attention_norm", "ln1"},
    {"input_layernorm", "ln1"},
    {"layer_norm1", "ln1"},
    {"norm1", "ln1"},
    {"post_attention_layernorm", "attn_post_norm"},
    {"post_attention_layernorm", "ln2"},
    {"ffn_norm", "ln2"},
    {"layer_norm2", "ln2"},
    {"norm2", "ln2"},
    {"pre_feedforward_layernorm", "ln2"},
    {"post_feedforward_layernorm", "ffn_post_norm"},

    {"qkv", "attn_qkv"},
    {"qkv", "attn_q", IN_THREE},
    {"q_proj", "attn_q", BY_HEAD},
    {"k_proj", "attn_k", BY_HEAD},
    {"v_proj", "attn_v"},
    {"q_norm", "attn_q_norm"},
    {"k_norm", "attn_k_norm"},
    {"o_proj", "attn_out"},
    {"out_proj", "attn_out"},
    {"proj", "attn_out"},

    {"gate_proj", "ffn_gate"},
    {"fc1", "ffn_up"},
    {"linear_fc1", "ffn_up"},
    {"up_proj", "ffn_up"},
    {"fc2", "ffn_down"},
    {"linear_fc2", "ffn_down"},
    {"down_proj", "ffn_down"},
    {0},
};
static const char *const modules[] = {"self_attn.", "attention.",    "attn.",
                                      "mlp.",       "feed_forward.", NULL};

static const projector_name deep_rows[] = {
    {"ln_q", "norm"}, {"mlp.0", "fc1"}, {"mlp.2", "fc2"}, {0}};

/* ---- Names ----------------------------------------------------------------------------------- */

typedef struct origin {
    char name[2 * CHECKPOINT_NAME_BYTES]; /* of the first tensor; or ours, if no row has it */
    conversion way;
    bool is_there;
} origin;

static bool skip(const char **name, const char *start) {
    bool starts = string_starts_with(*name, start);
    *name += starts ? strlen(start) : 0;
    return starts;
}

static bool skip_any(const char **name, const char *const *starts) {
    while (*starts && !skip(name, *starts))
        starts++;
    return *starts;
}

static int32_t skip_number(const char **name) {
    char *end;
    int32_t number = (int32_t)strtol(*name, &end, 10);
    *name = end + (*end == '.');
    return number;
}

/* DeepStack's mergers are numbered by the layers that they follow. */
static int32_t find_deep_layer(const gguf_source *self, int32_t index) {
    int32_t layer = 0;
    for (; layer < self->stored_layers; layer++) {
        char name[64];
        snprintf(name, sizeof name, PROJECTOR_DEEP_SIGN, layer);
        if (projector_find(self, name) && !index--)
            break;
    }
    return layer;
}

static const char *unswap(const gguf_source *self, const char *stored) {
    return !self->swaps_mlp                  ? stored
           : strcmp(stored, "ffn_up") == 0   ? "ffn_down"
           : strcmp(stored, "ffn_down") == 0 ? "ffn_up"
                                             : stored;
}

static origin find_origin(const gguf_source *self, const char *name) {
    origin found = {0};
    snprintf(found.name, sizeof found.name, "%s", name);
    const projector_name *row = outer_rows;
    char start[48] = "";
    bool is_image = skip_any(&name, roots);
    if (!is_image && skip(&name, "audio_tower.layers.")) {
        snprintf(start, sizeof start, "a.blk.%d.", skip_number(&name));
        skip_any(&name, modules);
        row = projector_audio_layer_names;
    } else if (!is_image) {
        row = projector_audio_names;
    } else if (skip_any(&name, layer_lists)) {
        snprintf(start, sizeof start, "v.blk.%d.", skip_number(&name));
        skip_any(&name, modules);
        row = layer_rows;
    } else if (skip(&name, "merger_list.")) {
        int32_t index = skip_number(&name);
        if (self->is_within_model)
            snprintf(start, sizeof start, "v.deepstack_merger.%d.", index);
        else
            snprintf(start, sizeof start, "v.deepstack.%d.", find_deep_layer(self, index));
        row = deep_rows;
    }
    for (; row->ours && !found.is_there; row++) {
        const char *end = name;
        if (!skip(&end, row->ours) || (*end && *end != '.'))
            continue;
        skip(&end, ".linear");
        const char *stored = is_image ? unswap(self, row->stored) : row->stored;
        snprintf(found.name, sizeof found.name, "%s%s%s", start, stored, end);
        if (!*end && !projector_find(self, found.name))
            snprintf(found.name, sizeof found.name, "%s%s.weight", start, stored);
        found.way = row->way;
        found.is_there = projector_find(self, found.name);
    }
    return found;
}

bool projector_has(const gguf_source *self, const char *name) {
    return find_origin(self, name).is_there;
}

/* ---- Tensors as they are stored -------------------------------------------------------------- */

/* Whether its inner sizes make rows of that length. */
static bool has_shape(const gguf_entry *entry, int32_t rows, int32_t columns) {
    uint64_t length = 1;
    if (strcmp(entry->tensor->name, "v.patch_embed.weight") == 0) /* its channels count as rows */
        return entry->tensor->shape[3] == 3 * (uint64_t)rows &&
               gguf_entry_items(entry) == (uint64_t)rows * (uint64_t)columns;
    for (size_t i = 0; i < GGUF_MAX_RANK && length < (uint64_t)columns; i++)
        length *= entry->tensor->shape[i];
    return length == (uint64_t)columns && gguf_entry_items(entry) == (uint64_t)rows * length;
}

static const weight *bind_stored(checkpoint *source, const char *name, int32_t rows,
                                 int32_t columns) {
    gguf_entry *entry = projector_find(source->gguf, name);
    const ggml_layout *layout = entry ? ggml_layout_find(entry->tensor->type) : NULL;
    if (!entry)
        fault_set(&source->fault, INGLE_ERROR_FORMAT, "tensor %s is missing" GGUF_MISCONVERTED,
                  name);
    else if (!has_shape(entry, rows, columns))
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "tensor %s does not have the shape that the metadata imply" GGUF_MISCONVERTED,
                  name);
    weight *made = entry ? checkpoint_allocate(source, 1, sizeof *made) : NULL;
    if (!made)
        return NULL;
    entry->taken = gguf_entry_items(entry);
    bool reads = source->gguf->reads_data;
    *made = (weight){entry->tensor->name, rows, columns, .mapped = reads};
    const uint8_t *place = reads ? ranges_place(&entry->file->ranges, entry->tensor->offset) : NULL;
    if (reads && !place)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    if (!layout || !ggml_layout_bind(layout, place, NULL, made))
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "tensor %s has a type that is not supported there; use the F16 mmproj file",
                  name);
    if (!reads)
        made->source = WEIGHT_RANDOM;
    return checkpoint_ok(source) ? made : NULL;
}

/* ---- Undoing the conversion ------------------------------------------------------------------ */

/* Rows that are [channel][pixel]. Two frames become [channel][frame][pixel], and one becomes
 * [pixel][channel]. */
typedef struct planes {
    const weight *frames[2];
} planes;

static size_t floats_bytes(const weight *matrix) {
    return ROUND_UP((size_t)matrix->columns * sizeof(float), 16);
}

static size_t planes_scratch_bytes(const weight *matrix) {
    const weight *const *frames = ((const planes *)matrix->packed)->frames;
    return floats_bytes(matrix) + weight_scratch_bytes(frames[0]) +
           (frames[1] ? weight_scratch_bytes(frames[1]) : 0);
}

static void read_planes(const weight *matrix, int32_t row, void *scratch, row_draft draft) {
    const weight *const *frames = ((const planes *)matrix->packed)->frames;
    size_t pixels = (size_t)frames[0]->columns / 3;
    float *values = scratch;
    for (size_t frame = 0; frame < 2 && frames[frame]; frame++) {
        weight_read_floats(frames[frame], row, (uint8_t *)scratch + floats_bytes(matrix), values);
        for (size_t i = 0; i < 3 * pixels; i++) {
            size_t channel = i / pixels, pixel = i % pixels;
            size_t at = frames[1] ? (2 * channel + frame) * pixels + pixel : 3 * pixel + channel;
            float_store(matrix->format.type, draft.values, at, values[i]);
        }
    }
}

static void forget_planes(const weight *matrix, int32_t first, int32_t count) {
    const weight *const *frames = ((const planes *)matrix->packed)->frames;
    for (size_t frame = 0; frame < 2 && frames[frame]; frame++)
        weight_forget_rows(frames[frame], first, count);
}

static const weight *bind_planes(checkpoint *source, origin from, int32_t rows, int32_t columns) {
    static const weight_packing packing = {planes_scratch_bytes, read_planes, forget_planes};
    char second[sizeof from.name + 2];
    snprintf(second, sizeof second, "%s.1", from.name);
    int32_t each = from.way == IN_FRAMES ? columns / 2 : columns;
    planes parts = {{bind_stored(source, from.name, rows, each),
                     from.way == IN_FRAMES ? bind_stored(source, second, rows, each) : NULL}};
    planes *kept = checkpoint_allocate(source, 1, sizeof *kept);
    weight *made = checkpoint_allocate(source, 1, sizeof *made);
    if (!kept || !made || !*parts.frames)
        return NULL;
    *kept = parts;
    weight_format format = parts.frames[0]->format;
    bool keeps_type = !parts.frames[1] && !format_is_quantized(format);
    *made = (weight){parts.frames[0]->name,
                     rows,
                     columns,
                     {keeps_type ? format.type : FLOAT_F32},
                     WEIGHT_REPACKED,
                     .packing = &packing,
                     .packed = kept};
    return made;
}

static const weight *bind_three(checkpoint *source, origin from, int32_t rows, int32_t columns) {
    const weight *parts[3];
    char *letter = strstr(from.name, "attn_q") + strlen("attn_");
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        *letter = "qkv"[i];
        if (!(parts[i] = bind_stored(source, from.name, rows / 3, columns)))
            return NULL;
    }
    bool is_alike = formats_equal(parts[0]->format, parts[1]->format) &&
                    formats_equal(parts[0]->format, parts[2]->format);
    return is_alike ? view_stack(source, parts, COUNT_OF(parts))
                    : ollama_encoder_stack(source, parts);
}

/* Each run of rows is stored as [inner][outer]. */
static const weight *transpose_runs(checkpoint *source, const weight *stored, int32_t outer,
                                    int32_t inner) {
    int32_t run = outer * inner, *order = checkpoint_allocate(source, (size_t)run, sizeof *order);
    if (!order || !stored)
        return NULL;
    for (int32_t i = 0; i < run; i++)
        order[i] = i % inner * outer + i / inner;
    return view_pick(source, stored, (row_pattern){run, run, .order = order});
}

static const weight *bind(checkpoint *source, origin from, int32_t rows, int32_t columns) {
    if (from.way == IN_THREE)
        return bind_three(source, from, rows, columns);
    if (from.way == IN_FRAMES || from.way == PLANAR)
        return bind_planes(source, from, rows, columns);
    const weight *stored = bind_stored(source, from.name, rows, columns);
    if (from.way == BY_AXIS)
        return transpose_runs(source, stored, rows / 2, 2);
    bool is_shuffled = from.way == BY_HEAD && source->gguf->shuffle == PAIRS_MADE_ADJACENT;
    return is_shuffled ? transpose_runs(source, stored, 2, source->gguf->head_size / 2) : stored;
}

void projector_bind_matrix(checkpoint *source, const char *module, weight *matrix) {
    const char *name = matrix->name;
    const weight *bound =
        bind(source, find_origin(source->gguf, module), matrix->rows, matrix->columns);
    if (bound)
        *matrix = *bound;
    matrix->name = name;
}

const weight *projector_vector(checkpoint *source, const char *name, tensor_shape shape) {
    origin from = find_origin(source->gguf, name);
    int32_t count = (int32_t)shape_count(shape);
    const weight *stored = from.way == PLANAR ? bind_stored(source, from.name, count, 1)
                                              : bind(source, from, count, 1);
    if (from.way == PLANAR)
        stored = transpose_runs(source, stored, count / 3, 3);
    return source->gguf->reads_data && checkpoint_ok(source) ? stored : NULL;
}
