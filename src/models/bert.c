/* BERT, and the encoders that differ from it in little but their names: a LayerNorm after each
 * residual sum, and a table of positions. RoBERTa counts those from after its padding token. MPNet
 * adds a bias for each distance to its scores. Nomic's has RoPE and a gated MLP. */
#include "models/encoding.h"
#include "models/families.h"

#include "base/memory.h"

#define WORDS "embeddings.word_embeddings"
#define TYPES "embeddings.token_type_embeddings"

enum { MAX_POSITIONS = 1 << 16, MAX_TYPES = 1024 };

typedef struct bert_layout {
    const char *root, *layers;
    const char *heads[3], *output, *first_norm, *up, *down, *second_norm;
    const char *pooler, *labels; /* of a classifier */
    bool has_types, skips_padding;
} bert_layout;

static const decoder_sizes usual = {.vocab = 30522,
                                    .hidden = 768,
                                    .intermediate = 3072,
                                    .layers = 12,
                                    .heads = 12,
                                    .context = 512,
                                    .epsilon = 1e-12};

static const bert_layout bert = {
    "bert.",
    "encoder.layer",
    {"attention.self.query", "attention.self.key", "attention.self.value"},
    "attention.output.dense",
    "attention.output.LayerNorm",
    "intermediate.dense",
    "output.dense",
    "output.LayerNorm",
    "pooler.dense",
    "classifier",
    .has_types = true};

/* Each type gets a table of its own, with its embedding added in. */
static void add_positions(builder *build, const bert_layout *names) {
    config settings = build->config;
    int32_t count = build->sizes.context, hidden = build->sizes.hidden;
    int32_t types = names->has_types ? config_int(settings, "type_vocab_size", 2, 0, MAX_TYPES) : 0;
    int32_t padding =
        names->skips_padding ? config_int(settings, "pad_token_id", 1, 0, count - 2) : -1;
    if (count > MAX_POSITIONS || padding + 1 >= count)
        config_refuse(settings, "max_position_embeddings", "no table of positions has that size");
    if (strcmp(config_string(settings, "position_embedding_type", "absolute"), "absolute") != 0)
        config_refuse(settings, "position_embedding_type",
                      "ingle runs this family with absolute positions");
    const float *places =
        encoding_read_table(build, "embeddings.position_embeddings", count, hidden);
    const float *kinds = types ? encoding_read_table(build, TYPES, types, hidden) : NULL;
    int32_t used = types > 1 && encoding_classifies(settings.object) ? 2 : 1;
    size_t each = (size_t)count * (size_t)hidden;
    float *rows = used > 1 ? BUILD_ARRAY(build, 2 * each, float) : (float *)places;
    bool has_values = checkpoint_ok(build->source) && kinds && !build->source->only_sizes;
    for (size_t at = 0; has_values && at < (size_t)used * each; at += (size_t)hidden)
        for (size_t i = 0; i < (size_t)hidden; i++)
            rows[at + i] = places[at % each + i] + kinds[at / each * (size_t)hidden + i];
    build->reading->positions = (text_positions){rows, used, count, hidden, padding + 1, padding};
    build->sizes.context = MAX(count - padding - 1, 1);
    program_add(build->code, (op){OP_SUPPLY, .output = build->residual, .supply = {.adds = true}});
}

static void normalize(builder *build, const char *module) {
    encoding_layer_norm(build, build->residual, build->residual, module, true);
}

static void begin(builder *build, const char *root, const char *layers) {
    encoding_enter(build, (const char *const[]){"", root, NULL}, WORDS ".weight");
    build->layers_name = layers;
    encoding_embed(build, WORDS);
}

static void add_layers(builder *build, const bert_layout *names, op_attend attend) {
    int32_t hidden = build->sizes.hidden, width = build->sizes.intermediate;
    op_activate function = {build_read_activation(build->config, "hidden_act", "gelu")};
    add_positions(build, names);
    normalize(build, "embeddings.LayerNorm");
    while (build_next_layer(build)) {
        op_matmul heads = {.part_count = 3};
        for (int32_t i = 0; i < heads.part_count; i++)
            heads.parts[i] = build_linear(build, NAME("%s", names->heads[i]), hidden, hidden, true);
        encoding_attend(build, build->residual, heads, (op_rope){0}, attend,
                        build_linear(build, NAME("%s", names->output), hidden, hidden, true));
        normalize(build, names->first_norm);
        view inner = build_matmul(build, build->residual,
                                  build_linear(build, NAME("%s", names->up), width, hidden, true));
        program_add(build->code, (op){OP_ACTIVATE, inner, inner, .activate = function});
        build_add_matmul(build, inner,
                         build_linear(build, NAME("%s", names->down), hidden, width, true), NULL);
        normalize(build, names->second_norm);
    }
    encoding_export(build);
}

/* BERT's pooler lies within the model, and the others' beside it. */
static void add_classifier(builder *build, const bert_layout *names, readout_kind function) {
    readout *head = &build->reading->head;
    if (!encoding_classifies(build->config.object))
        return;
    if (names != &bert)
        encoding_leave(build);
    readout_add_linear(head, build->source, NAME("%s", names->pooler), build->sizes.hidden, true);
    readout_add(head, build->source, (readout_step){function});
    encoding_add_labels(build, names->labels, true, CLASSIFIES_FIRST);
}

static void build_plainly(builder *build, const bert_layout *names, readout_kind function) {
    encoding_read_sizes(build, usual, "layer_norm_eps");
    begin(build, names->root, names->layers);
    add_layers(build, names, (op_attend){0});
    add_classifier(build, names, function);
}

void bert_build(builder *build) {
    build_plainly(build, &bert, READOUT_TANH);
}

static bert_layout roberta_layout(const char *root) {
    bert_layout names = bert;
    names.root = root;
    names.pooler = "classifier.dense";
    names.labels = "classifier.out_proj";
    names.skips_padding = true;
    return names;
}

void roberta_build(builder *build) {
    bert_layout names = roberta_layout("roberta.");
    build_plainly(build, &names, READOUT_TANH);
}

void distilbert_build(builder *build) {
    static const bert_layout names = {"distilbert.",
                                      "transformer.layer",
                                      {"attention.q_lin", "attention.k_lin", "attention.v_lin"},
                                      "attention.out_lin",
                                      "sa_layer_norm",
                                      "ffn.lin1",
                                      "ffn.lin2",
                                      "output_layer_norm",
                                      "pre_classifier",
                                      "classifier"};
    encoding_rename(build, "dim", "hidden_size");
    encoding_rename(build, "hidden_dim", "intermediate_size");
    encoding_rename(build, "n_heads", "num_attention_heads");
    encoding_rename(build, "n_layers", "num_hidden_layers");
    encoding_rename(build, "activation", "hidden_act");
    build_assume(build, "num_hidden_layers", "6");
    build_plainly(build, &names, READOUT_RELU);
}

/* ---- MPNet ----------------------------------------------------------------------------------- */

/* transformers uses so many buckets, whatever the table has. */
enum { BUCKETS = 32, EXACT = BUCKETS / 4, FARTHEST = 128 };

/* Each side has half of them: one for each near distance, and then two for each doubling. */
static int32_t bucket_of(int32_t distance) {
    int32_t size = abs(distance), bucket = MIN(size, EXACT);
    while (size >= EXACT && bucket < BUCKETS / 2 - 1 &&
           size * size >= EXACT * EXACT << (bucket - EXACT + 1))
        bucket++;
    return bucket + (distance > 0 ? BUCKETS / 2 : 0);
}

static op_attend read_distances(builder *build) {
    int32_t heads = build->sizes.heads, width = 2 * FARTHEST + 1;
    int32_t rows =
        config_int(build->config, "relative_attention_num_buckets", BUCKETS, BUCKETS, 1024);
    const float *table = encoding_read_table(build, "encoder.relative_attention_bias", rows, heads);
    float *biases = BUILD_ARRAY(build, heads * width, float);
    for (int32_t at = 0; biases && at < heads * width; at++)
        biases[at] = table[bucket_of(at % width - FARTHEST) * heads + at / width];
    return (op_attend){.distance_bias = biases, .farthest = FARTHEST};
}

void mpnet_build(builder *build) {
    bert_layout names = roberta_layout("mpnet.");
    memcpy(names.heads,
           (const char *[]){"attention.attn.q", "attention.attn.k", "attention.attn.v"},
           sizeof names.heads);
    names.output = "attention.attn.o";
    names.first_norm = "attention.LayerNorm";
    names.has_types = false;
    json_object_object_del((json_object *)build->config.object, "pad_token_id"); /* always 1 */
    encoding_read_sizes(build, usual, "layer_norm_eps");
    begin(build, names.root, names.layers);
    add_layers(build, &names, read_distances(build));
    add_classifier(build, &names, READOUT_TANH);
}

/* ---- Nomic BERT ------------------------------------------------------------------------------ */

static void read_nomic_sizes(builder *build) {
    static const char *const older[][2] = {{"n_embd", "hidden_size"},
                                           {"n_inner", "intermediate_size"},
                                           {"n_head", "num_attention_heads"},
                                           {"n_layer", "num_hidden_layers"},
                                           {"layer_norm_epsilon", "layer_norm_eps"},
                                           {"rotary_emb_base", "rope_theta"}};
    static const char *const variants[] = {
        "prenorm",      "qkv_proj_bias",          "mlp_fc1_bias",
        "mlp_fc2_bias", "rotary_emb_interleaved", "use_rms_norm"};
    config settings = build->config;
    for (size_t i = 0; i < COUNT_OF(older); i++)
        encoding_rename(build, older[i][0], older[i][1]);
    decoder_sizes defaults = usual;
    defaults.vocab = 30528;
    defaults.context = 2048;
    defaults.theta = 1000;
    encoding_read_sizes(build, defaults, "layer_norm_eps");
    for (size_t i = 0; i < COUNT_OF(variants); i++)
        if (config_bool(settings, variants[i], false))
            config_refuse(settings, variants[i],
                          "ingle runs this family as nomic-embed-text v1 has it");
    if (config_number(settings, "rotary_emb_fraction", 1, 0, 1) != 1)
        config_refuse(settings, "rotary_emb_fraction", "ingle turns all of this family's heads");
    if (encoding_classifies(settings.object))
        config_refuse(settings, "architectures", "ingle runs this family for embedding");
}

void nomic_bert_build(builder *build) {
    read_nomic_sizes(build);
    int32_t hidden = build->sizes.hidden, width = build->sizes.intermediate;
    op_rope rope = build_read_rope(build);
    activation_kind function = build_read_activation(build->config, "hidden_act", "silu");
    begin(build, "nomic_bert.", "encoder.layers");
    int32_t types = config_int(build->config, "type_vocab_size", 2, 1, MAX_TYPES);
    op_activate first_type = {ACTIVATION_AFFINE,
                              .gain = checkpoint_ones(build->source, (size_t)hidden),
                              .bias = encoding_read_table(build, TYPES, types, hidden)};
    program_add(build->code,
                (op){OP_ACTIVATE, build->residual, build->residual, .activate = first_type});
    normalize(build, "emb_ln");
    while (build_next_layer(build)) {
        op_matmul heads = {{build_linear(build, NAME("attn.Wqkv"), 3 * hidden, hidden, false)}, 1};
        encoding_attend(build, build->residual, heads, rope, (op_attend){0},
                        build_linear(build, NAME("attn.out_proj"), hidden, hidden, false));
        normalize(build, "norm1");
        matmul_part up = build_linear(build, NAME("mlp.fc11"), width, hidden, false);
        matmul_part gate = build_linear(build, NAME("mlp.fc12"), width, hidden, false);
        view inner = build_gated(build, build->residual, gate, up, function);
        build_add_matmul(build, inner, build_linear(build, NAME("mlp.fc2"), hidden, width, false),
                         NULL);
        normalize(build, "norm2");
    }
    encoding_export(build);
}
