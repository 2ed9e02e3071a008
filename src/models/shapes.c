#include "models/shapes.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "models/builder.h"

typedef struct shape {
    const char *name, *family;
    decoder_sizes sizes;
    const char *rest; /* of config.json, where it differs from the family's defaults */
} shape;

#define TIED "\"tie_word_embeddings\": true, "

static const shape shapes[] = {
    /* vocab, hidden, intermediate, layers, heads, kv_heads, head_size, context */
    {"qwen3-0.6b",
     "qwen3",
     {151936, 1024, 3072, 28, 16, 8, 128, 40960},
     TIED "\"rope_theta\": 1e6"},
    {"qwen3-4b", "qwen3", {151936, 2560, 9728, 36, 32, 8, 128, 40960}, TIED "\"rope_theta\": 1e6"},
    {"qwen3-8b", "qwen3", {151936, 4096, 12288, 36, 32, 8, 128, 40960}, "\"rope_theta\": 1e6"},
    {"qwen3-30b-a3b",
     "qwen3_moe",
     {151936, 2048, 6144, 48, 32, 4, 128, 40960},
     "\"rope_theta\": 1e6, \"norm_topk_prob\": true"},
    {"qwen3.5-4b",
     "qwen3_5",
     {248320, 2560, 9216, 32, 16, 4, 256, 262144},
     TIED "\"mtp_num_hidden_layers\": 1,"
          "\"rope_theta\": 1e7, \"vision_config\": {\"depth\": 24, \"hidden_size\": 1024,"
          "\"intermediate_size\": 4096, \"out_hidden_size\": 2560}, \"image_processor\": {"
          "\"image_mean\": 0.5, \"image_std\": 0.5, \"min_pixels\": 65536,"
          "\"max_pixels\": 16777216}"},
    {"llama-3.2-1b",
     "llama",
     {128256, 2048, 8192, 16, 32, 8, 64, 131072},
     TIED "\"rope_theta\": 5e5"},
    {"llama-3.1-8b", "llama", {128256, 4096, 14336, 32, 32, 8, 128, 131072}, "\"rope_theta\": 5e5"},
    {"gemma3-4b",
     "gemma3",
     {262208, 2560, 10240, 34, 8, 4, 256, 131072},
     "\"sliding_window\": 1024, \"rope_scaling\": {\"rope_type\": \"linear\", \"factor\": 8}"},
    {"glm-4.7-flash",
     "glm4_moe_lite",
     {154880, 2048, 10240, 47, 20, 20, 64, 202752},
     "\"rope_theta\": 1e6, \"num_nextn_predict_layers\": 1"},
    {"gpt-oss-20b",
     "gpt_oss",
     {201088, 2880, 2880, 24, 64, 8, 64, 131072},
     "\"num_local_experts\": 32, \"quantization_config\": {\"quant_method\": \"mxfp4\"}"},
};

static const struct {
    const char *suffix, *dtype;
} types[] = {{"", "bfloat16"}, {":bf16", "bfloat16"}, {":f16", "float16"}, {":f32", "float32"}};

static bool write_config(const shape *known, const char *dtype, int32_t bits,
                         json_object **settings, ingle_error *error) {
    decoder_sizes sizes = known->sizes;
    buffer text = {0};
    buffer_add_format(&text,
                      "{\"model_type\": \"%s\", \"dtype\": \"%s\", \"vocab_size\": %d,"
                      "\"hidden_size\": %d, \"intermediate_size\": %d, \"num_hidden_layers\": %d,"
                      "\"num_attention_heads\": %d, \"num_key_value_heads\": %d, \"head_dim\": %d,"
                      "\"max_position_embeddings\": %d, %s",
                      known->family, dtype, sizes.vocab, sizes.hidden, sizes.intermediate,
                      sizes.layers, sizes.heads, sizes.kv_heads, sizes.head_size, sizes.context,
                      known->rest);
    if (bits > 0)
        buffer_add_format(&text, ", \"quantization\": {\"bits\": %d}", bits);
    buffer_add_byte(&text, '}');
    bool ok = text.failed ? error_memory(error)
                          : json_parse(text.data, text.size, JSON_STRICT, settings, error);
    buffer_free(&text);
    return ok;
}

bool shapes_make_config(const char *name, int32_t bits, json_object **settings,
                        ingle_error *error) {
    for (const shape *known = shapes; known < shapes + COUNT_OF(shapes); known++) {
        if (!string_starts_with(name, known->name))
            continue;
        const char *suffix = name + strlen(known->name);
        if (!bits && !*suffix)
            bits = 4;
        for (size_t i = 0; i < COUNT_OF(types); i++)
            if (strcmp(suffix, types[i].suffix) == 0)
                return write_config(known, types[i].dtype, bits, settings, error);
    }
    buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(shapes); i++)
        buffer_add_format(&names, "%s, ", shapes[i].name);
    error_write(error, INGLE_ERROR_NOT_FOUND,
                "there is no shape \"%.80s\"; choose one of %swith :f16, :bf16 or :f32 after it "
                "for float weights",
                name, buffer_string(&names));
    buffer_free(&names);
    return false;
}
