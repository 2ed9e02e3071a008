/* The architectures of text encoders, and the head of any that classifies. */
#include "checkpoint/gguf/settings.h"

#include <stdio.h>

#define WINDOW "attention.sliding_window"

enum { POOLING_BY_FIRST = 2 };

/* The outermost size of a tensor that is in no layer, or 0. */
static int64_t count_rows(const metadata *self, const char *name) {
    const gguf_entry *entry = gguf_parts_find(&self->source->parts, -1, name);
    return entry ? (int64_t)entry->tensor->shape[1] : 0;
}

void gguf_read_classifier(metadata *self) {
    int64_t labels = count_rows(self, "cls.output.weight");
    if (!labels)
        return;
    metadata_append(self, PUT_ARRAY(self->config, "architectures"),
                    json_object_new_string("ForSequenceClassification"));
    PUT_SIZE(self->config, "num_labels", labels);
    if (labels == 2 && !self->source->is_encoder) { /* the converter's order, for Qwen3-Reranker */
        json_object *names = PUT_OBJECT(self->config, "id2label");
        PUT_STRING(names, "0", "yes");
        PUT_STRING(names, "1", "no");
    }
}

static void read_norms(metadata *self, const char *epsilon_key) {
    const char *key = "attention.layer_norm_epsilon", *other = "attention.layer_norm_rms_epsilon";
    if (!metadata_find(self, key) && metadata_find(self, other)) /* as for some ModernBERTs */
        key = other;
    metadata_require(self, key);
    PUT_NUMBER(self->config, epsilon_key, metadata_number(self, key, 0));
    PUT_SIZE(self->config, "type_vocab_size", count_rows(self, "token_types.weight"));
}

/* RoBERTa's positions have lost their first rows, so all run as BERT. */
void gguf_read_bert(metadata *self) {
    int64_t positions = count_rows(self, "position_embd.weight");
    read_norms(self, "layer_norm_eps");
    if (positions)
        PUT_SIZE(self->config, "max_position_embeddings", positions);
    if (count_rows(self, "cls.output.weight") &&
        !(count_rows(self, "cls.weight") && count_rows(self, "token_types.weight")))
        metadata_fail(self, INGLE_ERROR_UNSUPPORTED,
                      "the converter left out part of this cross-encoder's head, so its scores "
                      "would be wrong; use its safetensors checkpoint");
}

void gguf_read_nomic_bert(metadata *self) {
    read_norms(self, "layer_norm_eps");
    gguf_read_rope(self, PUT_OBJECT(self->config, "rope_parameters"), (rope_defaults){1000});
}

void gguf_read_modern_bert(metadata *self) {
    json_object *settings = self->config, *ropes = PUT_OBJECT(settings, "rope_parameters");
    read_norms(self, "norm_eps");
    gguf_read_rope(self, PUT_OBJECT(ropes, "full_attention"), (rope_defaults){160000});
    PUT_NUMBER(PUT_OBJECT(ropes, "sliding_attention"), "rope_theta",
               metadata_number(self, "rope.freq_base_swa", 1e4));
    PUT_SIZE(settings, "local_attention", metadata_need(self, WINDOW));
    PUT_SIZE(settings, "global_attn_every_n_layers", metadata_size(self, WINDOW "_pattern", 3));
    PUT_BOOL(settings, "norm_bias", metadata_tensor(self, "ffn_norm.bias") != NULL);
    PUT_BOOL(settings, "mlp_bias", metadata_tensor(self, "ffn_up.bias") != NULL);
    PUT_BOOL(settings, "classifier_bias", count_rows(self, "cls.bias") > 0);
    PUT_STRING(settings, "classifier_activation",
               metadata_string(self, "classifier.activation", "gelu"));
    PUT_STRING(settings, "classifier_pooling",
               metadata_size(self, "classifier.pooling_type", 0) == POOLING_BY_FIRST ? "cls"
                                                                                     : "mean");
}

void gguf_read_dense_modules(metadata *self) {
    static const char *const names[DENSE_MODULES][2] = {{"dense_2.weight", "dense.0.weight"},
                                                        {"dense_3.weight", "dense.1.weight"}};
    for (int i = 0; i < DENSE_MODULES; i++) {
        char key[32];
        snprintf(key, sizeof key, DENSE_SIZE_KEY, i);
        int64_t rows = count_rows(self, names[i][0]) + count_rows(self, names[i][1]);
        if (rows)
            PUT_SIZE(self->config, key, rows);
    }
}
