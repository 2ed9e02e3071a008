#include "models/whisper.h"

#include "base/memory.h"
#include "checkpoint/names.h"
#include "models/passes.h"
#include "models/vision/tower.h"

#include <math.h>

enum { TAPS = 3, MAX_BANDS = 512, WINDOW_POSITIONS = 1500, MIN_CONTEXT = 16, MAX_CONTEXT = 4096 };

/* ---- Settings -------------------------------------------------------------------------------- */

static void read_sizes(builder *build, whisper *self) {
    config settings = build->config;
    if (config_has(settings, "n_audio_state"))
        fault_set(settings.fault, INGLE_ERROR_UNSUPPORTED,
                  "this Whisper is laid out for mlx-whisper; use one for transformers, such as "
                  "openai/whisper-large-v3-turbo, with --quantize if you like");
    decoder_sizes *sizes = &build->sizes;
    self->bands = config_int(settings, "num_mel_bins", 80, 1, MAX_BANDS);
    self->hidden = sizes->hidden = config_int(settings, "d_model", 384, 1, 16384);
    self->vocab = sizes->vocab = config_int(settings, "vocab_size", 51865, 1, BUILD_MAX_VOCAB);
    self->context = sizes->context =
        config_int(settings, "max_target_positions", 448, MIN_CONTEXT, MAX_CONTEXT);
    self->positions = WINDOW_POSITIONS;
    if (config_int(settings, "max_source_positions", WINDOW_POSITIONS, 1, INT32_MAX) !=
        WINDOW_POSITIONS)
        config_refuse(settings, "max_source_positions", "ingle hears windows of 30 seconds");
    sizes->heads = sizes->kv_heads =
        config_int(settings, "decoder_attention_heads", 6, 1, BUILD_MAX_HEADS);
    if (config_int(settings, "encoder_attention_heads", 6, 1, BUILD_MAX_HEADS) != sizes->heads)
        config_refuse(settings, "encoder_attention_heads", "it must equal decoder_attention_heads");
    sizes->head_size = MAX(sizes->hidden / sizes->heads, 1);
    if (sizes->hidden % sizes->heads || sizes->head_size > BUILD_MAX_HEAD_SIZE)
        config_refuse(settings, "d_model", "it must part into heads of at most 1024");
    sizes->layers = config_int(settings, "decoder_layers", 4, 1, BUILD_MAX_LAYERS);
    sizes->tied = true; /* in that there is always a head */
    build->kept_layers = MIN(build->kept_layers ? build->kept_layers : INT32_MAX, sizes->layers);
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

static view layer_norm(tower *half, const char *module) {
    return tower_layer_norm(half, half->build.residual, module, TORCH_EPSILON);
}

/* `letters` are some of "qkv". Keys have no bias. */
static view project(tower *half, view input, const char *module, const char *letters) {
    builder *build = &half->build;
    op_matmul matmul = {.part_count = (int32_t)strlen(letters)};
    for (int32_t i = 0; i < matmul.part_count; i++)
        matmul.parts[i] = build_linear(build, NAME("%s.%c_proj", module, letters[i]), input.width,
                                       input.width, letters[i] != 'k');
    view heads = build_buffer(build, matmul.part_count * input.width);
    program_add(build->code, (op){OP_MATMUL, input, heads, .matmul = matmul});
    return heads;
}

/* `heads` has the queries, and then any keys and values to store. */
static view attend(tower *half, view heads, int32_t cache, attend_mask mask) {
    builder *build = &half->build;
    int32_t hidden = build->sizes.hidden;
    op_attend how = {cache, .scale = (float)(1 / sqrt(build->sizes.head_size)), .mask = mask};
    if (heads.width > hidden)
        program_add(build->code,
                    (op){OP_KV_WRITE, view_slice(heads, hidden, 2 * hidden), .cache = cache});
    view mixed = build_buffer(build, hidden);
    program_add(build->code, (op){OP_ATTEND, view_slice(heads, 0, hidden), mixed, .attend = how});
    return mixed;
}

static void add_output(tower *half, view mixed, const char *module) {
    build_add_matmul(&half->build, mixed,
                     tower_linear(half, module, mixed.width, mixed.width, true), NULL);
}

static void add_self_attention(tower *half, int32_t cache, attend_mask mask) {
    view heads = project(half, layer_norm(half, "self_attn_layer_norm"), "self_attn", "qkv");
    add_output(half, attend(half, heads, cache, mask), "self_attn.out_proj");
}

static void add_mlp(tower *half) {
    tower_mlp(half, layer_norm(half, "final_layer_norm"), "fc1", "fc2",
              build_read_activation(half->build.config, "activation_function", "gelu"));
}

static void add_caches(const builder *decoder, program *code) {
    decoder_sizes sizes = decoder->sizes;
    for (int32_t i = 0; i < decoder->kept_layers; i++)
        program_add_kv_cache(code,
                             (program_kv_cache){sizes.heads, sizes.head_size, sizes.head_size});
}

/* ---- The convolutions ------------------------------------------------------------------------ */

/* A position's row of the port has the first convolution's input for each tap of the second: three
 * frames, and a 1 that stands for the bias. The tap before the first frame is all zeros, and so
 * gives the zeros that the second is padded with. */
void whisper_lay_frames(const whisper *self, const float *features, float *rows) {
    size_t bands = (size_t)self->bands, width = (size_t)self->frames_width / TAPS;
    int32_t frames = self->positions * WHISPER_STRIDE;
    memset(rows, 0, (size_t)self->positions * TAPS * width * sizeof *rows);
    for (int32_t at = 1; at < self->positions * TAPS; at++) {
        float *input = rows + (size_t)at * width;
        int32_t before = at / TAPS * WHISPER_STRIDE + at % TAPS - 2;
        for (int32_t frame = MAX(before, 0); frame < MIN(before + TAPS, frames); frame++)
            memcpy(input + (size_t)(frame - before) * bands, features + (size_t)frame * bands,
                   bands * sizeof *input);
        input[TAPS * bands] = 1;
    }
}

static const weight *first_kernel(builder *build, size_t bands, size_t width) {
    int32_t hidden = build->sizes.hidden;
    const float *taps =
        checkpoint_floats(build->source, NAME(WHISPER_SIGN), SHAPE(hidden, (int32_t)bands, TAPS));
    const float *bias = checkpoint_floats(build->source, NAME("encoder.conv1.bias"), SHAPE(hidden));
    float *values = BUILD_ARRAY(build, (size_t)hidden * width, float);
    weight *kernel = BUILD_ARRAY(build, 1, weight);
    if (!taps || !bias || !values || !kernel)
        return NULL;
    for (size_t row = 0; row < (size_t)hidden; row++) {
        for (size_t i = 0; i < TAPS * bands; i++)
            values[row * width + i % TAPS * bands + i / TAPS] = *taps++;
        values[row * width + TAPS * bands] = bias[row];
    }
    *kernel = (weight){"encoder.conv1", hidden,        (int32_t)width,
                       {FLOAT_F32},     WEIGHT_STORED, .data = {(const uint8_t *)values}};
    return kernel;
}

/* Its columns are [channel][tap]. It is never quantized. */
static matmul_part second_kernel(builder *build) {
    checkpoint *source = build->source;
    int32_t hidden = build->sizes.hidden;
    const weight *stored =
        checkpoint_stored(source, NAME("encoder.conv2"), SHAPE(hidden, hidden, TAPS));
    if (stored && format_is_quantized(stored->format))
        fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                  "%s is a quantized convolution, which is not supported", stored->name);
    weight *kernel = BUILD_ARRAY(build, 1, weight);
    if (!stored || !kernel)
        return (matmul_part){0};
    *kernel = *stored;
    kernel->rows = hidden;
    kernel->columns = hidden * TAPS;
    source->parameters += (uint64_t)hidden * (uint64_t)kernel->columns;
    source->weight_bytes += weight_bytes(kernel);
    return (matmul_part){kernel,
                         checkpoint_floats(source, NAME("encoder.conv2.bias"), SHAPE(hidden))};
}

static void add_convolutions(tower *half, const whisper *self, view frames) {
    builder *build = &half->build;
    const op_activate gelu = {ACTIVATION_GELU_ERF};
    int32_t hidden = self->hidden, width = frames.width / TAPS;
    matmul_part first = {first_kernel(build, (size_t)self->bands, (size_t)width)};
    view taps = build_buffer(build, TAPS * hidden), channels = build_buffer(build, TAPS * hidden);
    for (int32_t tap = 0; tap < TAPS; tap++)
        program_add(build->code,
                    (op){OP_MATMUL, view_slice(frames, tap * width, width),
                         view_slice(taps, tap * hidden, hidden), .matmul = {{first}, 1}});
    int32_t *order = BUILD_ARRAY(build, TAPS * hidden, int32_t);
    for (int32_t i = 0; order && i < TAPS * hidden; i++)
        order[i] = i % TAPS * hidden + i / TAPS;
    program_add(build->code, (op){OP_PERMUTE, taps, channels, .order = order});
    view second = build_matmul(build, tower_activate(half, channels, gelu), second_kernel(build));
    program_add(build->code, (op){OP_ADD, tower_activate(half, second, gelu), build->residual});
}

/* ---- The two halves -------------------------------------------------------------------------- */

/* Its own layers take turns with the first cache, before that gets what it is for. */
static void build_encoder(const builder *decoder, whisper *self) {
    tower half = {*decoder};
    builder *build = &half.build;
    build->code = &self->encoder;
    build->layers_name = "encoder.layers";
    build->kept_layers = config_int(build->config, "encoder_layers", 4, 1, BUILD_MAX_LAYERS);
    build->sizes.intermediate = build_read_width(build, "encoder_ffn_dim", 1536);
    add_caches(decoder, build->code);
    self->frames_width = TAPS * ROUND_UP(TAPS * self->bands + 1, 64);
    self->encoder_positions =
        checkpoint_floats(build->source, NAME("encoder.embed_positions.weight"),
                          SHAPE(self->positions, self->hidden));

    view frames = build_buffer(build, self->frames_width);
    build->residual = build_buffer(build, self->hidden);
    program_add(build->code, (op){OP_INPUT, .output = frames, .port = {WHISPER_PORT_FRAMES}});
    program_add(build->code,
                (op){OP_INPUT, .output = build->residual, .port = {WHISPER_PORT_POSITIONS}});
    add_convolutions(&half, self, frames);
    while (build_next_layer(build)) {
        add_self_attention(&half, 0, MASK_SEQUENCE);
        add_mlp(&half);
    }
    view states = layer_norm(&half, "encoder.layer_norm");

    build->layers_name = decoder->layers_name;
    build->kept_layers = decoder->kept_layers;
    while (build_next_layer(build))
        program_add(build->code, (op){OP_KV_WRITE, project(&half, states, "encoder_attn", "kv"),
                                      .cache = build->layer});
    pass_order_inputs(build->code, build->source);
}

static void build_decoder(const builder *outer, whisper *self) {
    tower half = {*outer};
    builder *build = &half.build;
    checkpoint *source = build->source;
    tensor_shape table = SHAPE(self->vocab, self->hidden);
    build->sizes.intermediate = build_read_width(build, "decoder_ffn_dim", 1536);
    add_caches(build, build->code);
    self->decoder_positions = checkpoint_floats(source, NAME("decoder.embed_positions.weight"),
                                                SHAPE(self->context, self->hidden));
    const weight *embedding = checkpoint_matrix(source, NAME("decoder.embed_tokens"), table);

    build->residual = build_buffer(build, self->hidden);
    view words = build_buffer(build, self->hidden);
    program_add(build->code,
                (op){OP_INPUT, .output = build->residual, .port = {WHISPER_PORT_POSITIONS}});
    program_add(build->code, (op){OP_EMBED, .output = words, .embed = {embedding}});
    program_add(build->code, (op){OP_ADD, words, build->residual});
    while (build_next_layer(build)) {
        add_self_attention(&half, build->layer, MASK_AFTER_SPAN);
        view queries =
            project(&half, layer_norm(&half, "encoder_attn_layer_norm"), "encoder_attn", "q");
        view mixed = attend(&half, queries, build->layer, MASK_SPAN);
        add_output(&half, build_end_mixing(build, mixed), "encoder_attn.out_proj");
        add_mlp(&half);
    }
    view hidden = layer_norm(&half, "decoder.layer_norm");
    view logits = program_add_buffer(build->code, ROWS_LOGITS, self->vocab);
    matmul_part head = {config_bool(build->config, "tie_word_embeddings", true)
                            ? embedding
                            : checkpoint_matrix(source, "proj_out", table)};
    program_add(build->code, (op){OP_MATMUL, hidden, logits, .matmul = {{head}, 1}});
    program_add(build->code, (op){OP_OUTPUT, logits, .port = {WHISPER_PORT_LOGITS}});
}

void whisper_build(builder *build) {
    checkpoint *source = build->source;
    whisper *self = build->speech = BUILD_ARRAY(build, 1, whisper);
    if (!self)
        return;
    read_sizes(build, self);
    if (!names_find_root(source, ROOTS(""), WHISPER_SIGN))
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "tensor model.encoder.conv1.weight is missing, so a shard is absent or the "
                  "checkpoint is only a decoder");
    build->root_name = source->root_name;
    build->layers_name = "decoder.layers";
    build_encoder(build, self);
    self->encoder_bytes = source->weight_bytes;
    build_decoder(build, self);
    build->code->may_round_floats = self->encoder.may_round_floats = true;
    if (checkpoint_ok(source))
        program_check(&self->encoder, &source->fault);
}
