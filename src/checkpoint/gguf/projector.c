/* The settings of llama.cpp's projectors. What its converter leaves out is as the family's
 * checkpoints publish it. */
#include "checkpoint/gguf/projector.h"

#include "base/gguf_projectors.h"
#include "base/memory.h"
#include "checkpoint/gguf/projector_audio.h"

#include <math.h>
#include <stdio.h>

#define TOWER(key, value) PUT_SIZE(to.tower, key, value)
#define EPSILON "vision.attention.layer_norm_epsilon"
#define SCALE "vision.projector.scale_factor"
#define MERGE "vision.spatial_merge_size"

enum { MAX_SIDE = 65536 };

typedef struct sections {
    json_object *outer, *text, *tower, *pixels;
} sections;

static const gguf_tensor *find_tensor(const metadata *self, const char *name) {
    const gguf_entry *entry = projector_find(self->source, name);
    return entry ? entry->tensor : NULL;
}

int64_t projector_size(const metadata *self, const char *name, int axis) {
    const gguf_tensor *found = find_tensor(self, name);
    return found ? (int64_t)MIN(MAX(found->shape[axis], 1), INT32_MAX) : 1;
}

/* The files state it wrongly for some families. */
static int64_t mlp_width(const metadata *self) {
    return projector_size(self, "v.blk.0.ffn_up.weight", self->source->swaps_mlp ? 0 : 1);
}

static void put_edge(metadata *self, json_object *pixels, const char *key, int64_t edge) {
    PUT_SIZE(PUT_OBJECT(pixels, key), "longest_edge", edge);
}

static void put_areas(metadata *self, sections to, int32_t least, int32_t most) {
    TOWER("spatial_merge_size", metadata_size(self, MERGE, 2));
    PUT_SIZE(to.pixels, "min_pixels", metadata_size(self, "vision.image_min_pixels", least));
    PUT_SIZE(to.pixels, "max_pixels", metadata_size(self, "vision.image_max_pixels", most));
}

/* Appends the layers that an array names, if the key is there. */
static void read_layers(metadata *self, const char *key, json_object *list) {
    const gguf_value *value = metadata_find(self, key);
    int64_t *items = NULL;
    size_t count = 0;
    if (value && self->fault.status == INGLE_OK)
        gguf_read_integers(self->file, value->key, &items, &count, &self->fault);
    for (size_t i = 0; i < MIN(count, GGUF_MAX_LAYERS); i++)
        metadata_append(self, list, json_object_new_int64(items[i]));
    free(items);
}

static const char *read_activation(metadata *self) {
    return metadata_bool(self, "use_gelu", false) ? "gelu" : "silu";
}

/* ---- The families ---------------------------------------------------------------------------- */

/* The converter writes an epsilon of 1e-5 where a config leaves it at 1e-6, so that is not read. */
static void read_smolvlm(metadata *self, sections to) {
    int32_t side = MIN(metadata_need(self, "vision.image_size"), MAX_SIDE);
    PUT_SIZE(to.outer, "scale_factor", metadata_size(self, SCALE, 2));
    put_edge(self, to.pixels, "size", metadata_size(self, "vision.preproc_image_size", 4 * side));
    put_edge(self, to.pixels, "max_image_size", side);
}

static void read_gemma3(metadata *self, sections to) {
    int32_t side = metadata_need(self, "vision.image_size");
    int64_t rows = side / metadata_need(self, "vision.patch_size") / metadata_size(self, SCALE, 4);
    PUT_SIZE(to.outer, "mm_tokens_per_image",
             metadata_size(self, "mm.tokens_per_image", (int32_t)MIN(rows * rows, INT32_MAX)));
    PUT_NUMBER(to.tower, "layer_norm_eps", metadata_number(self, EPSILON, 1e-6));
    put_edge(self, to.pixels, "size", side);
}

static void read_gemma4(metadata *self, sections to) {
    int64_t head_size = projector_size(self, "v.blk.0.attn_q_norm.weight", 0);
    TOWER("head_dim", head_size);
    TOWER("num_key_value_heads", projector_size(self, "v.blk.0.attn_k.weight", 1) / head_size);
    TOWER("position_embedding_size", projector_size(self, "v.position_embd.weight", 1));
    TOWER("pooling_kernel_size", metadata_size(self, SCALE, 3));
    PUT_BOOL(to.tower, "use_clipped_linears",
             find_tensor(self, "v.blk.0.attn_q.input_min") != NULL);
    PUT_BOOL(to.tower, "standardize", find_tensor(self, "v.std_scale") != NULL);
    /* The small models, which have an embedding for each layer, are causal throughout. */
    if (!json_object_get_int(json_get(to.text, "hidden_size_per_layer_input")))
        PUT_STRING(to.text, "use_bidirectional_attention", "vision");
}

static void read_gemma4_unified(metadata *self, sections to) {
    TOWER("patch_size", lround(sqrt((double)projector_size(self, "v.patch_embd.weight", 0) / 3)));
    TOWER("pooling_kernel_size", 1);
    TOWER("mm_embed_dim", projector_size(self, "v.patch_embd.weight", 1));
    TOWER("mm_posemb_size", projector_size(self, "v.position_embd.weight", 1));
}

static void read_glm4v(metadata *self, sections to) {
    put_areas(self, to, 12544, 9633792);
    TOWER("out_hidden_size", mlp_width(self));
    TOWER("intermediate_size", projector_size(self, "mm.up.weight", 1));
    PUT_STRING(to.tower, "hidden_act", read_activation(self));
    PUT_BOOL(to.tower, "attention_bias", find_tensor(self, "v.blk.0.attn_qkv.bias") != NULL);
}

static void read_llama4(metadata *self, sections to) {
    PUT_NUMBER(to.tower, "pixel_shuffle_ratio", 1.0 / metadata_size(self, SCALE, 2));
    TOWER("projector_input_dim", projector_size(self, "mm.model.mlp.1.weight", 1));
    TOWER("projector_output_dim", projector_size(self, "mm.model.mlp.2.weight", 1));
    put_edge(self, to.pixels, "size", metadata_need(self, "vision.image_size"));
}

static void read_mistral3(metadata *self, sections to) {
    if (!find_tensor(self, "mm.patch_merger.weight"))
        metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                      "ingle runs Pixtral's encoder as Mistral 3 has it, with merged patches");
    self->source->shuffle =
        self->source->is_within_model ? PAIRS_AS_THEY_WERE : PAIRS_MADE_ADJACENT;
    self->source->head_size = metadata_need(self, "vision.embedding_length") /
                              metadata_need(self, "vision.attention.head_count");
    PUT_SIZE(to.outer, "spatial_merge_size",
             metadata_size(self, MERGE, metadata_size(self, "spatial_merge_size", 2)));
    PUT_BOOL(to.outer, "multimodal_projector_bias", find_tensor(self, "mm.1.bias") != NULL);
    PUT_STRING(to.tower, "hidden_act", read_activation(self));
    put_edge(
        self, to.pixels, "size",
        metadata_size(self, "vision.preproc_image_size", metadata_need(self, "vision.image_size")));
}

static void read_qwen2_vl(metadata *self, sections to) {
    int32_t width = metadata_need(self, "vision.embedding_length");
    put_areas(self, to, 3136, 12845056);
    TOWER("embed_dim", width);
    /* The half keeps the product from falling short when it is rounded down. */
    PUT_NUMBER(to.tower, "mlp_ratio", ((double)mlp_width(self) + 0.5) / width);
}

static void read_qwen2_5_vl(metadata *self, sections to) {
    put_areas(self, to, 3136, 12845056);
    TOWER("window_size", metadata_size(self, "vision.window_size", 112));
    json_object *whole = PUT_ARRAY(to.tower, "fullatt_block_indexes");
    read_layers(self, "vision.fullatt_block_indexes", whole);
    if (json_length(whole))
        return;
    int32_t period = self->source->is_within_model ? 8 : metadata_need(self, "vision.n_wa_pattern");
    for (int32_t i = 0; i < self->source->stored_layers; i++)
        if ((i + 1) % period == 0)
            metadata_append(self, whole, json_object_new_int(i));
}

static void read_qwen3_vl(metadata *self, sections to) {
    bool is_omni = metadata_bool(self, "has_audio_encoder", false);
    put_areas(self, to, metadata_size(self, "vision.shortest_edge", is_omni ? 3136 : 65536),
              metadata_size(self, "vision.longest_edge", is_omni ? 12845056 : 16777216));
    if (!json_get(to.pixels, "image_mean")) { /* the processor's defaults are Qwen2's */
        PUT_NUMBER(to.pixels, "image_mean", 0.5);
        PUT_NUMBER(to.pixels, "image_std", 0.5);
    }
    TOWER("num_position_embeddings", projector_size(self, "v.position_embd.weight", 1));
    json_object *deep = PUT_ARRAY(to.tower, "deepstack_visual_indexes");
    read_layers(self, "vision.deepstack_visual_indexes", deep);
    for (int32_t i = 0; i < self->source->stored_layers; i++) {
        char name[64];
        snprintf(name, sizeof name, PROJECTOR_DEEP_SIGN, i);
        if (find_tensor(self, name))
            metadata_append(self, deep, json_object_new_int(i));
    }
    if (string_starts_with(json_get_string(to.text, "model_type"), "qwen3_5"))
        PUT_STRING(to.outer, "model_type", "qwen3_5");
}

typedef struct projector_family {
    const char *type, *model_type;
    void (*read)(metadata *self, sections to);
    const char *tokens[2]; /* the placeholder, and what may stand in for it */
} projector_family;

static const projector_family families[] = {
    {"gemma3", "gemma3", read_gemma3, {"<image_soft_token>", "<pad>"}},
    {"gemma4uv", "gemma4_unified", read_gemma4_unified, {"<|image|>"}},
    {"gemma4v", "gemma4", read_gemma4, {"<|image|>"}},
    {"glm4v", "glm4v", read_glm4v, {"<|image|>"}},
    {"idefics3", "idefics3", read_smolvlm, {"<image>"}},
    {"llama4", "llama4", read_llama4, {"<|patch|>"}},
    {"pixtral", "mistral3", read_mistral3, {"[IMG]"}},
    {"qwen2.5vl_merger", "qwen2_5_vl", read_qwen2_5_vl, {"<|image_pad|>"}},
    {"qwen2vl_merger", "qwen2_vl", read_qwen2_vl, {"<|image_pad|>"}},
    {"qwen3vl_merger", "qwen3_vl", read_qwen3_vl, {"<|image_pad|>"}},
};

/* ---- What they share ------------------------------------------------------------------------- */

/* Ollama leaves most out, as they are the processor's defaults. */
static void read_channels(metadata *self, const char *key, json_object *pixels) {
    double *values = NULL;
    size_t count = 0;
    const gguf_value *value = metadata_find(self, key);
    if (self->source->is_within_model && (!value || !value->count))
        return;
    json_object *list = PUT_ARRAY(pixels, key + strlen("vision."));
    metadata_require(self, key);
    if (self->fault.status == INGLE_OK)
        gguf_read_numbers(self->file, metadata_find(self, key)->key, &values, &count, &self->fault);
    for (size_t i = 0; i < MIN(count, 4); i++)
        metadata_append(self, list, json_object_new_double(values[i]));
    free(values);
}

static void read_tower(metadata *self, sections to) {
    gguf_source *source = self->source;
    int32_t width = metadata_need(self, "vision.embedding_length");
    int32_t layers = metadata_size(self, "vision.block_count", 0);
    source->stored_layers = MIN(layers, GGUF_MAX_LAYERS);
    source->swaps_mlp = projector_size(self, "v.blk.0.ffn_up.weight", 0) != width &&
                        projector_size(self, "v.blk.0.ffn_down.weight", 0) == width;
    TOWER("hidden_size", width);
    TOWER("intermediate_size", mlp_width(self));
    TOWER("num_hidden_layers", layers);
    TOWER("num_attention_heads", metadata_size(self, "vision.attention.head_count", 0));
    TOWER("patch_size", metadata_need(self, "vision.patch_size"));
    TOWER("image_size", metadata_size(self, "vision.image_size", 0));
    PUT_NUMBER(to.tower, "rms_norm_eps", metadata_number(self, EPSILON, 1e-6));
    read_channels(self, "vision.image_mean", to.pixels);
    read_channels(self, "vision.image_std", to.pixels);
}

/* Puts the id of the first of two names that the vocabulary has; the second may be NULL. */
static bool read_token(metadata *self, const gguf_file *model, const char *const names[2],
                       const char *key) {
    gguf_string *tokens;
    size_t count, id = 0;
    if (self->fault.status != INGLE_OK ||
        !gguf_read_strings(model, "tokenizer.ggml.tokens", &tokens, &count, &self->fault))
        return false;
    /* Ollama's Gemma 3 lists its placeholder, but has no row for it. */
    const gguf_tensor *embedding = gguf_find_tensor(model, "token_embd.weight");
    count = embedding ? (size_t)MIN(count, embedding->shape[1]) : count;
    for (size_t i = 0; i < 2 && names[i] && (!i || id == count); i++)
        for (id = 0; id < count && strcmp(tokens[id].text, names[i]) != 0;)
            id++;
    free(tokens);
    PUT_SIZE(self->config, key, (int64_t)id);
    return id < count;
}

static void read_all(metadata *self, const checkpoint *model) {
    const char *type = self->source->is_within_model ? ollama_encoder_type(model->gguf)
                                                     : gguf_projector_type(self->file);
    const projector_family *family = families;
    while (family < families + COUNT_OF(families) - 1 && strcmp(family->type, type) != 0)
        family++;
    sections to = {self->config};
    PUT_STRING(to.outer, "model_type", family->model_type);
    to.text = metadata_put(self, to.outer, "text_config", json_object_get(model->json));
    to.tower = PUT_OBJECT(to.outer, "vision_config");
    to.pixels = PUT_OBJECT(to.outer, "image_processor");
    read_tower(self, to);
    if (self->fault.status == INGLE_OK)
        family->read(self, to);
    const gguf_file *text = model->gguf->parts.files;
    if (!read_token(self, text, family->tokens, "image_token_id"))
        metadata_fail(self, INGLE_ERROR_NOT_FOUND,
                      "it is another model's, as this one's vocabulary has no %s", *family->tokens);
    const char *audio[2] = {self->source->is_within_model ? NULL : projector_read_audio(self)};
    if (*audio && !read_token(self, text, audio, "audio_token_id") && self->config)
        json_object_object_del(self->config, "audio_config");
}

/* ---- Opening --------------------------------------------------------------------------------- */

static bool open_file(gguf_source *self, const gguf_source *text, const char *path,
                      ingle_error *error) {
    const gguf_file *model = text->parts.files;
    self->is_within_model = !path && ollama_encoder_type(text);
    if (self->is_within_model)
        return gguf_parts_open(model->path, &self->parts, error);
    char *found = path ? NULL : gguf_projector_find(model, error);
    bool ok = (path || found) && gguf_parts_open(path ? path : found, &self->parts, error) &&
              gguf_projector_check(model, self->parts.files, error);
    free(found);
    return ok;
}

static checkpoint *read_settings(gguf_source *source, const checkpoint *model, ingle_error *error) {
    const gguf_file *file = source->parts.files;
    metadata self = {source, file, "clip", mem_array(file->value_count, sizeof(bool)),
                     json_object_new_object()};
    if (source->is_within_model)
        gguf_get_string(file, "general.architecture", &self.architecture, NULL);
    if (self.was_read && self.config)
        read_all(&self, model);
    else
        (void)error_memory(&self.fault);
    free(self.was_read);
    if (!error_pass(&self.fault, error)) {
        json_object_put(self.config);
        return NULL;
    }
    checkpoint *made = checkpoint_new(self.config);
    if (made)
        made->gguf = source;
    else
        (void)error_memory(error);
    return made;
}

checkpoint *projector_open(const char *model, const char *path, gguf_need need,
                           ingle_error *error) {
    checkpoint *text = gguf_source_open(model, GGUF_NEEDS_HEADERS, error), *made = NULL;
    gguf_source *self = text ? mem_array(1, sizeof *self) : NULL;
    if (text && (self || error_memory(error))) {
        *self = (gguf_source){
            .reads_data = need != GGUF_NEEDS_HEADERS, .layers = 1, .is_projector = true};
        if (open_file(self, text->gguf, path, error))
            made = read_settings(self, text, error);
    }
    if (!made)
        gguf_source_free(self);
    checkpoint_free(text);
    return made;
}

/* The model's own, the other encoder's, a table of sinusoids, and a row of the model's embedding.
 */
static bool may_go_unused(const gguf_source *self, const char *name, bool in_audio) {
    bool hears = string_starts_with(name, "a.") || string_starts_with(name, "mm.a.");
    bool sees = string_starts_with(name, "v.") || string_starts_with(name, "mm.");
    return (self->is_within_model && !sees) || hears != in_audio ||
           strcmp(name, "a.position_embd.weight") == 0 ||
           strcmp(name, "v.token_embd.img_break") == 0;
}

void projector_check_use(checkpoint *source, bool in_audio) {
    const gguf_parts *parts = &source->gguf->parts;
    for (size_t i = 0; source->has_files && i < parts->entry_count; i++)
        if (!parts->entries[i].taken &&
            !may_go_unused(source->gguf, parts->entries[i].tensor->name, in_audio))
            fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                      "ingle has no use for tensor %.200s in this encoder, and without it would "
                      "not run it exactly",
                      parts->entries[i].tensor->name);
}
