/* The settings that all architectures share. Where a key is absent, they are llama.cpp's. */
#include "checkpoint/gguf/settings.h"

#include "base/memory.h"

#include <math.h>

enum { MAX_DIVISORS = 512 };

/* ---- The rotary embedding -------------------------------------------------------------------- */

static void read_divisors(metadata *self, json_object *rope) {
    gguf_entry *entry = gguf_parts_find(&self->source->parts, -1, "rope_freqs.weight");
    if (!entry)
        return;
    float values[MAX_DIVISORS];
    size_t count = (size_t)MIN(self->source->turned / 2, MAX_DIVISORS);
    entry->taken = count;
    if (!self->source->reads_data)
        return;
    if (!gguf_entry_read_floats(entry, count, values)) {
        metadata_fail(self, INGLE_ERROR_FORMAT,
                      "tensor rope_freqs.weight is not %zu floats" GGUF_MISCONVERTED, count);
        return;
    }
    json_object *list = PUT_ARRAY(rope, ROPE_DIVISORS);
    for (size_t i = 0; i < count; i++)
        metadata_append(self, list, json_object_new_double(values[i]));
}

/* M-RoPE's. A fourth is always empty. */
static void read_sections(metadata *self, json_object *rope) {
    const gguf_value *key = metadata_find(self, "rope.dimension_sections");
    key = key ? key : metadata_find(self, "rope.mrope_section"); /* Ollama's */
    int64_t *sections = NULL;
    size_t count = 0;
    if (key && self->fault.status == INGLE_OK)
        gguf_read_integers(self->file, key->key, &sections, &count, &self->fault);
    json_object *list =
        count > 1 && sections[0] > 0 && sections[1] > 0 ? PUT_ARRAY(rope, "mrope_section") : NULL;
    for (size_t i = 0; list && i < MIN(count, 3); i++)
        metadata_append(self, list, json_object_new_int64(sections[i]));
    free(sections);
}

/* llama.cpp's key, or else Ollama's. */
static double read_either(metadata *self, const char *key, const char *other, double fallback) {
    return metadata_number(self, key, metadata_number(self, other, fallback));
}

static void read_yarn(metadata *self, json_object *rope, double factor) {
    PUT_NUMBER(rope, "beta_fast",
               read_either(self, "rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast", 32));
    PUT_NUMBER(rope, "beta_slow",
               read_either(self, "rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow", 1));
    PUT_BOOL(rope, "truncate", metadata_bool(self, "rope.scaling.yarn_truncate", true));
    PUT_NUMBER(rope, "mscale", metadata_number(self, "rope.scaling.mscale", 1));
    PUT_NUMBER(
        rope, "mscale_all_dim",
        read_either(self, "rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim", 0));
    /* The key also takes a config's "attn_factor", which is published as 1 or as the inverse of
     * the usual scale, and which neither transformers nor llama.cpp applies. */
    double scale = metadata_number(self, "rope.scaling.yarn_attn_factor", 0);
    if (scale != 0 && scale != 1 &&
        !(factor > 1 && fabs(scale * (0.1 * log(factor) + 1) - 1) < 1e-5))
        PUT_NUMBER(rope, "attention_factor", scale);
}

void gguf_read_rope(metadata *self, json_object *rope, rope_defaults defaults) {
    gguf_source *source = self->source;
    PUT_NUMBER(rope, "rope_theta",
               read_either(self, "rope.freq_base", "rope.global.freq_base",
                           defaults.theta != 0 ? defaults.theta : 10000));
    source->turned = metadata_size(self, "rope.dimension_count",
                                   defaults.turned ? defaults.turned : source->head_size);
    /* The half keeps the product from falling short when it is rounded down. */
    PUT_NUMBER(rope, "partial_rotary_factor",
               source->turned == source->head_size ? 1
                                                   : (source->turned + 0.5) / source->head_size);
    int32_t original = defaults.original_context;
    PUT_SIZE(rope, "original_max_position_embeddings",
             metadata_size(self, "rope.scaling.original_context_length",
                           original ? original : metadata_need(self, "context_length")));
    read_divisors(self, rope);
    read_sections(self, rope);

    double factor = read_either(self, "rope.scaling.factor", "rope.scale_linear", defaults.factor);
    const char *type = metadata_string(self, "rope.scaling.type", "");
    if (!*type)
        type = defaults.type ? defaults.type : "linear";
    bool is_yarn = strcmp(type, "yarn") == 0, scales = is_yarn || strcmp(type, "linear") == 0;
    if (!scales && strcmp(type, "none") != 0 && strcmp(type, "default") != 0)
        metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                      "%s.rope.scaling.type is \"%.80s\", and only none, linear and yarn are "
                      "supported",
                      self->architecture, type);
    if (!scales || factor == 0)
        return;
    PUT_STRING(rope, "rope_type", type);
    PUT_NUMBER(rope, "factor", factor);
    if (is_yarn)
        read_yarn(self, rope, factor);
}

/* ---- The rest -------------------------------------------------------------------------------- */

void gguf_read_window_pattern(metadata *self, const char *sliding_type, int32_t period,
                              int32_t slides[GGUF_MAX_LAYERS]) {
    const char *key = "attention.sliding_window_pattern";
    const gguf_value *stated = metadata_find(self, key);
    bool is_listed = stated && stated->is_array;
    metadata_layers(self, key, slides);
    if (stated && !is_listed)
        period = slides[0];
    json_object *types = PUT_ARRAY(self->config, "layer_types");
    for (int32_t i = 0; i < self->source->layers; i++) {
        slides[i] = is_listed ? slides[i] != 0 : !period || (i + 1) % period;
        metadata_append(self, types,
                        json_object_new_string(slides[i] ? sliding_type : "full_attention"));
    }
}

static void read_layers(metadata *self) {
    gguf_source *source = self->source;
    source->layers = 1;
    int32_t all = metadata_need(self, "block_count");
    int32_t further = metadata_size(self, "nextn_predict_layers", 0);
    if (all > GGUF_MAX_LAYERS || further >= all)
        metadata_fail(self, INGLE_ERROR_FORMAT,
                      "%s.block_count must be at most %d, and more than nextn_predict_layers",
                      self->architecture, GGUF_MAX_LAYERS);
    else
        source->layers = all - further;
    source->stored_layers = all;
    source->first_reusing = source->layers;
    if (further && !metadata_tensor(self, "attn_norm.weight"))
        metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                      "this file has only a model's layers for predicting further tokens (MTP); "
                      "give it with --draft-model, and the model's own GGUF file as the model");
}

static bool has_bias(const metadata *self) {
    return metadata_tensor(self, "attn_q.bias") || metadata_tensor(self, "attn_qkv.bias") ||
           metadata_tensor(self, "attn_kv_a_mqa.bias");
}

static void read_sizes(metadata *self) {
    json_object *settings = self->config;
    const gguf_parts *parts = &self->source->parts;
    const gguf_entry *embedding = gguf_parts_find(parts, -1, "token_embd.weight");
    int32_t hidden = metadata_need(self, "embedding_length");
    int32_t heads = metadata_need(self, "attention.head_count");
    self->source->head_size = metadata_size(self, "attention.key_length", MAX(hidden / heads, 1));
    PUT_SIZE(settings, "vocab_size", embedding ? (int64_t)embedding->tensor->shape[1] : 1);
    PUT_SIZE(settings, "num_hidden_layers", self->source->layers);
    PUT_SIZE(settings, "hidden_size", hidden);
    PUT_SIZE(settings, "num_attention_heads", heads);
    PUT_SIZE(settings, "max_position_embeddings", metadata_need(self, "context_length"));
    PUT_BOOL(settings, "tie_word_embeddings", !gguf_parts_find(parts, -1, "output.weight"));
    PUT_BOOL(settings, "attention_bias", has_bias(self));
    const char *activation = metadata_string(self, "hidden_activation", NULL);
    if (activation) {
        PUT_STRING(settings, "hidden_act", activation);
        PUT_STRING(settings, "hidden_activation", activation);
    }
    if (!self->source->is_encoder && !metadata_bool(self, "attention.causal", true))
        metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                      "%s.attention.causal is false, and ingle runs causal attention only",
                      self->architecture);
}

/* Those that an architecture may have settled in its own way. */
static void read_remaining(metadata *self) {
    json_object *settings = self->config;
    const char *epsilon = "attention.layer_norm_rms_epsilon";
    if (!json_get(settings, "head_dim"))
        PUT_SIZE(settings, "head_dim", self->source->head_size);
    if (!json_get(settings, "num_key_value_heads"))
        PUT_SIZE(settings, "num_key_value_heads",
                 metadata_size(self, "attention.head_count_kv",
                               metadata_need(self, "attention.head_count")));
    if (!json_get(settings, "intermediate_size"))
        PUT_SIZE(settings, "intermediate_size",
                 metadata_tensor(self, "ffn_down.weight")
                     ? metadata_need(self, "feed_forward_length")
                     : 1);
    if (!json_get(settings, "rope_parameters"))
        gguf_read_rope(self, PUT_OBJECT(settings, "rope_parameters"), (rope_defaults){0});
    if (!self->source->is_gemma && !self->source->is_encoder) /* Ollama leaves it out there */
        metadata_require(self, epsilon);
    PUT_NUMBER(settings, "rms_norm_eps",
               metadata_number(self, epsilon, metadata_find(self, epsilon) ? 0 : 1e-6));
}

static const gguf_architecture *find_architecture(metadata *self) {
    const gguf_value *stated = gguf_find(self->file, "general.architecture");
    if (!stated) {
        metadata_fail(self, INGLE_ERROR_FORMAT,
                      "general.architecture is missing, so the file is damaged or is no model");
        return NULL;
    }
    for (const gguf_architecture *row = gguf_architectures; row->name; row++)
        if (strcmp(row->name, stated->string.text) == 0)
            return row;
    buffer names = {0};
    for (const gguf_architecture *row = gguf_architectures; row->name; row++)
        buffer_add_format(&names, "%s%s", names.size ? ", " : "", row->name);
    metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                  "the architecture \"%.80s\" is not supported; use a model of one of %s",
                  stated->string.text, buffer_string(&names));
    buffer_free(&names);
    return NULL;
}

static void read_all(metadata *self) {
    const gguf_architecture *row = find_architecture(self);
    if (!row)
        return;
    self->architecture = row->name;
    PUT_STRING(self->config, "model_type", row->family);
    read_layers(self);
    /* Ollama's EmbeddingGemma differs from Gemma 3 in nothing but a pooling. */
    self->source->is_encoder = row->is_encoder || (strcmp(row->name, "gemma3") == 0 &&
                                                   metadata_size(self, "pooling_type", 0));
    read_sizes(self);
    if (row->read)
        row->read(self);
    gguf_read_classifier(self);
    read_remaining(self);
    metadata_refuse_unread(self);
}

bool gguf_read_settings(gguf_source *source, json_object **settings, ingle_error *error) {
    const gguf_file *file = source->parts.files;
    metadata self = {source, file, .was_read = mem_array(file->value_count, sizeof(bool)),
                     .config = json_object_new_object()};
    if (self.was_read && self.config)
        read_all(&self);
    else
        (void)error_memory(&self.fault);
    free(self.was_read);
    if (!error_pass(&self.fault, error)) {
        json_object_put(self.config);
        return false;
    }
    *settings = self.config;
    return true;
}
