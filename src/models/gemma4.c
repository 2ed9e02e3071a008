/* Gemma 4: Gemma 3 with plain gains and wider heads in the layers that see everything. The small
 * models give each layer an embedding of its own, and their last layers reuse earlier caches. The
 * large ones use keys as values, and may have experts beside the dense MLP. */
#include "models/families.h"

#include "checkpoint/names.h"

#include <math.h>
#include <stdlib.h>

static const decoder_sizes defaults = {.vocab = 262144,
                                       .hidden = 2304,
                                       .intermediate = 9216,
                                       .layers = 30,
                                       .heads = 8,
                                       .kv_heads = 4,
                                       .head_size = 256,
                                       .context = 131072,
                                       .sliding_window = 512,
                                       .tied = true,
                                       .activation = GATE_GELU,
                                       .layers_differ = true};

/* ---- Attention ------------------------------------------------------------------------------- */

/* What the layers with a sliding window have in common, or those without. */
typedef struct attention_kind {
    attention_block block;
    int32_t head_size, kv_heads;
    bool has_cache;
} attention_kind;

static bool layer_slides(const builder *build, int32_t layer) {
    return build_read_kind(build, ATTENTION_KINDS("sliding_attention"), layer, (layer + 1) % 6) &&
           layer < build->sizes.layers - 1;
}

/* The heads that per_layer_config gives the layers of a kind. */
static void read_own_heads(builder *build, config layers, bool slides) {
    decoder_sizes *sizes = &build->sizes;
    struct json_object_iter member;
    json_object_object_foreachC((json_object *)layers.object, member) {
        config own = config_section(layers, member.key);
        char *end;
        long layer = strtol(member.key, &end, 10);
        int known = config_has(own, "head_dim") + config_has(own, "num_key_value_heads");
        if (*end || layer < 0 || layer >= sizes->layers || !own.object ||
            json_object_object_length(own.object) != known) {
            config_refuse(
                layers, member.key,
                "in per_layer_config, a layer may have its own head_dim and num_key_value_heads");
        } else if (layer_slides(build, (int32_t)layer) == slides) {
            sizes->head_size =
                config_int(own, "head_dim", sizes->head_size, 2, BUILD_MAX_HEAD_SIZE);
            sizes->kv_heads =
                config_int(own, "num_key_value_heads", sizes->kv_heads, 1, BUILD_MAX_HEADS);
        }
    }
}

static void use_heads(builder *build, int32_t head_size, int32_t kv_heads) {
    build->sizes.head_size = head_size;
    build->sizes.kv_heads = kv_heads;
}

static attention_kind read_attention(builder *build, bool slides) {
    config settings = build->config, layers = config_section(settings, "per_layer_config");
    decoder_sizes *sizes = &build->sizes, usual = *sizes;
    attention_block block = {
        .attend = {.sliding_window = slides ? build_read_sliding_window_size(build) : 0,
                   .scale = 1},
        .head_norms = HEADS_WITH_GAINS,
        .value_norm = true,
        .post_norm = "post_attention_layernorm"};
    block.input_bias = block.output_bias = config_bool(settings, "attention_bias", false);
    block.keys_as_values = !slides && config_bool(settings, "attention_k_eq_v", false);
    if (layers.object) {
        read_own_heads(build, layers, slides);
    } else if (!slides) {
        sizes->head_size = config_int(settings, "global_head_dim", 512, 2, BUILD_MAX_HEAD_SIZE);
        if (block.keys_as_values)
            sizes->kv_heads = config_int(settings, "num_global_key_value_heads", sizes->kv_heads, 1,
                                         BUILD_MAX_HEADS);
    }
    build_check_heads(build);
    config ropes = config_section(settings, "rope_parameters");
    const char *key = slides ? "sliding_attention" : "full_attention";
    config_require(ropes, key);
    block.rope = build_read_rope_from(
        build, (rope_source){config_section(ropes, key), {0}, "rope_theta", slides ? 1e4 : 1e6});
    attention_kind kind = {block, sizes->head_size, sizes->kv_heads};
    use_heads(build, usual.head_size, usual.kv_heads);
    return kind;
}

static void add_attention(builder *build, attention_kind *kind, bool reuses_cache) {
    if (reuses_cache && !kind->has_cache)
        config_refuse(build->config, "num_kv_shared_layers",
                      "the layers before those must include one of each type");
    decoder_sizes usual = build->sizes;
    use_heads(build, kind->head_size, kind->kv_heads);
    kind->block.reuses_cache = reuses_cache;
    kind->block.attend.cache =
        build_attention(build, build_norm(build, "input_layernorm"), &kind->block);
    kind->has_cache = true;
    use_heads(build, usual.head_size, usual.kv_heads);
}

/* ---- The MLP and the experts ----------------------------------------------------------------- */

static void require_for_experts(config settings, const char *key) {
    if (!config_has(settings, key))
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"enable_moe_block\" is true, but \"%s\" is missing; use the "
                  "config.json that came with these weights",
                  key);
}

/* Has no width if the model has none. Their sizes have no defaults. */
static experts_block read_experts(builder *build) {
    config settings = build->config;
    if (!config_bool(settings, "enable_moe_block", false))
        return (experts_block){0};
    if (!config_has(settings, "num_local_experts"))
        require_for_experts(settings, "num_experts");
    require_for_experts(settings, "top_k_experts");
    require_for_experts(settings, "moe_intermediate_size");
    op_router router = build_read_router(build, "num_experts", "top_k_experts",
                                         (op_router){1, 1, .normalizes = true});
    return (experts_block){
        {router, .gate = {GATE_GELU}}, .width = build_read_width(build, "moe_intermediate_size", 1),
        .router = "router.proj",       .rounds_router = true,
        .module = "experts",           .stacked = "experts.switch_glu"};
}

static view route(builder *build, experts_block experts) {
    op_router *router = &experts.settings.router;
    router->scales = checkpoint_gains(build->source, NAME("router.per_expert_scale"),
                                      SHAPE(router->count), 0, 1);
    int32_t hidden = build->sizes.hidden;
    view input = build_norm(build, "pre_feedforward_layernorm_2"),
         judged = build_buffer(build, hidden);
    op_norm norm = build_read_norm(build, NULL, hidden);
    norm.gain = checkpoint_gains(build->source, NAME("router.scale"), SHAPE(hidden), 0,
                                 (float)(1 / sqrt(hidden)));
    build_add_norm(build, build->residual, judged, norm);
    return build_experts_apart(build, input, judged, &experts);
}

static void add_mlp(builder *build, int32_t width, const experts_block *experts, float scale) {
    mlp_weights mlp = build_read_mlp(build, (mlp_block){.width = width});
    view inner = build_mlp_inner(build, build_norm(build, "pre_feedforward_layernorm"), &mlp);
    view result = build_matmul(build, inner, mlp.parts[EXPERT_DOWN]);
    if (experts->width) {
        build_add_norm(build, result, result,
                       build_read_norm(build, "post_feedforward_layernorm_1", build->sizes.hidden));
        build_add_normalized(build, "post_feedforward_layernorm_2", route(build, *experts), result,
                             0);
    }
    build_add_normalized(build, "post_feedforward_layernorm", result, build->residual, scale);
}

/* ---- Inputs for each layer ------------------------------------------------------------------- */

/* The rows of an image or a recording look up the padding. */
static const weight *pad_token(builder *build, const weight *table, int32_t token) {
    if (!table || token >= table->rows)
        return table;
    int32_t rows = table->rows;
    int32_t pad = config_int((config){build->config.object, build->senses_fault}, "pad_token_id", 0,
                             0, rows - 1);
    row_pattern patterns[] = {{token, rows}, {1, rows, pad}, {rows - token - 1, rows, token + 1}};
    const weight *parts[3];
    int32_t count = 0;
    for (size_t i = 0; i < 3; i++)
        if (patterns[i].run)
            parts[count++] = view_pick(build->source, table, patterns[i]);
    return checkpoint_ok(build->source) ? view_stack(build->source, parts, count) : NULL;
}

/* [layer][size]: a blend of the token's row in a table and a projection of its embedding. */
static view embed_for_layers(builder *build, int32_t size) {
    decoder_sizes sizes = build->sizes;
    int32_t width = sizes.layers * size;
    int32_t rows =
        config_int(build->config, "vocab_size_per_layer_input", 262144, 1, BUILD_MAX_VOCAB);
    if (rows < sizes.vocab)
        config_refuse(build->config, "vocab_size_per_layer_input", "it must be vocab_size or more");
    view inputs = build_buffer(build, width);
    const weight *table =
        checkpoint_mapped_table(build->source, "embed_tokens_per_layer", SHAPE(rows, width));
    if (build->images)
        table = pad_token(build, pad_token(build, table, build->images->token),
                          build->images->audio_token);
    op_embed embed = {table, (float)sqrt(size), .stays_mapped = true};
    program_add(build->code, (op){OP_EMBED, .output = inputs, .embed = embed});

    matmul_part projection =
        build_linear(build, "per_layer_model_projection", width, sizes.hidden, false);
    op_norm norm = build_read_norm(build, "per_layer_projection_norm", size);
    norm.epsilon *= (float)sizes.hidden; /* in place of dividing the projection by sqrt(hidden) */
    norm.adds = true;
    norm.scale = (float)M_SQRT1_2;
    build_add_norm(build, build_matmul(build, build->residual, projection), inputs, norm);
    return inputs;
}

static void add_layer_input(builder *build, view inputs, int32_t size, float scale) {
    int32_t hidden = build->sizes.hidden;
    view own = build_current_rows(build, view_slice(inputs, build->layer * size, size));
    view gates =
        build_matmul(build, build->residual,
                     build_linear(build, NAME("per_layer_input_gate"), size, hidden, false));
    program_add(build->code, (op){OP_GATE, own, own, .gate = {GATE_GELU}, .extra = gates});
    view result = build_matmul(
        build, own, build_linear(build, NAME("per_layer_projection"), hidden, size, false));
    build_add_normalized(build, "post_per_layer_input_norm", result, build->residual, scale);
}

/* ---- The model ------------------------------------------------------------------------------- */

/* What the residual stream is multiplied by at the end of the layer. */
static float read_layer_scale(builder *build) {
    const float *scale = checkpoint_gains(build->source, NAME("layer_scalar"), SHAPE(1), 0, 1);
    if (scale && *scale == 0)
        fault_set(build->config.fault, INGLE_ERROR_FORMAT,
                  "tensor %s is 0, so the checkpoint is damaged", NAME("layer_scalar"));
    return scale ? *scale : 1;
}

static void read_sizes(builder *build, decoder_sizes usual) {
    build_read_sizes(build, usual);
    build_assume(build, "rope_parameters",
                 "{\"sliding_attention\": {}, \"full_attention\":"
                 "{\"rope_type\": \"proportional\", \"partial_rotary_factor\": 0.25}}");
}

/* An assistant's rows lie one position before the token that they are for, and so have a window
 * that is shorter by one. They turn as step_row.rotary says. */
static attention_kind borrow_cache(builder *build, bool slides, const attention_kind *models) {
    attention_kind kind = read_attention(build, slides);
    op_attend *attend = &kind.block.attend;
    head_expect(build, "size of a head", kind.head_size, models->head_size);
    head_expect(build, "number of KV heads", kind.kv_heads, models->kv_heads);
    attend->cache = models->block.attend.cache;
    attend->sliding_window = models->block.attend.sliding_window;
    attend->sliding_window -= attend->sliding_window > 1;
    kind.block.rope.axes = BUILD_ARRAY(build, kind.block.rope.pairs, uint8_t);
    kind.has_cache = models->has_cache;
    return kind;
}

/* A few narrow layers that attend to the model's last cache of each kind. They score every token,
 * where `use_ordered_embeddings` would save time by scoring only the likeliest clusters. */
static void build_assistant(builder *model, const attention_kind *global,
                            const attention_kind *local) {
    head_builder *self = model->drafter;
    builder own = head_start(model), *build = &own;
    int32_t backbone = model->sizes.hidden;
    names_find_root(build->source, (const char *[]){"", NULL}, "model.norm.weight");
    read_sizes(build, defaults);
    head_expect(build, "backbone's hidden size",
                config_int(build->source->root, "backbone_hidden_size", 1536, 1, BUILD_MAX_WIDTH),
                backbone);
    head_expect(build, "vocabulary's size", build->sizes.vocab, model->sizes.vocab);
    attention_kind kinds[] = {borrow_cache(build, false, global), borrow_cache(build, true, local)};
    decoder_sizes sizes = build->sizes;
    self->traits = (draft_head_traits){"assistant", .stays = true};

    view both = head_join(build, self->embed);
    build->residual = build_matmul(
        build, both, build_linear(build, "pre_projection", sizes.hidden, both.width, false));
    build->root_name = "model.";
    for (build->layer = 0; build->layer < sizes.layers && checkpoint_ok(build->source);
         build->layer++) {
        add_attention(build, &kinds[layer_slides(build, build->layer)], true);
        add_mlp(build, sizes.intermediate, &(experts_block){0}, read_layer_scale(build));
    }
    build->layer = -1;
    view hidden = build_norm(build, "norm");
    op_matmul back = {{build_linear(build, "post_projection", backbone, sizes.hidden, false)}, 1};
    program_add(build->code, (op){OP_MATMUL, hidden, self->carried, .matmul = back});
    bool is_tied = !checkpoint_has(build->source, HEAD ".weight");
    head_sample_own(build, hidden, is_tied ? "model." EMBEDDING : HEAD, sizes.vocab);
}

static void build_with(builder *build, decoder_sizes usual) {
    config settings = build->config;
    read_sizes(build, usual);
    attention_kind global = read_attention(build, false), local = read_attention(build, true);
    experts_block experts = read_experts(build);
    decoder_sizes sizes = build->sizes;
    int32_t first_reusing =
        sizes.layers - config_int(settings, "num_kv_shared_layers", 0, 0, sizes.layers);
    bool widens = config_bool(settings, "use_double_wide_mlp", false);
    int32_t own_size =
        config_int(settings, "hidden_size_per_layer_input", 256, 0, BUILD_MAX_WIDTH / sizes.layers);

    build_embedding(build, (float)sqrt(sizes.hidden));
    view own_inputs = own_size ? embed_for_layers(build, own_size) : (view){0};
    while (build_next_layer(build)) {
        bool reuses = build->layer >= first_reusing;
        float scale = read_layer_scale(build);
        add_attention(build, layer_slides(build, build->layer) ? &local : &global, reuses);
        add_mlp(build, sizes.intermediate * (widens && reuses ? 2 : 1), &experts,
                own_size ? 0 : scale);
        if (own_size)
            add_layer_input(build, own_inputs, own_size, scale);
    }
    build_head(build, gemma3_read_soft_cap(build));
    const head_builder *drafter = build->drafter;
    if (drafter && drafter->kind == HEAD_ASSISTANT && drafter->carried.width &&
        checkpoint_ok(build->source))
        build_assistant(build, &global, &local);
}

void gemma4_build(builder *build) {
    build_with(build, defaults);
}

/* Gemma 4 12B, which has no encoders. Its language model differs only in its defaults. */
void gemma4_unified_build(builder *build) {
    decoder_sizes usual = defaults;
    usual.context = 262144;
    usual.sliding_window = 1024;
    build_assume(build, "hidden_size_per_layer_input", "0"); /* so a quantized copy tells mlx-lm */
    build_with(build, usual);
}
