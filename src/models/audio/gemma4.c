/* Gemma 4: USM's Conformer, in which a row sees only a few before it, with products that may be
 * clamped. Gemma 4 12B projects samples, with no layers. */
#include "models/vision/tower.h"

#include "base/memory.h"

#include <math.h>

#define CHANNELS_KEY "subsampling_conv_channels"
#define FILTER "lconv1d.depthwise_conv1d.weight"
#define USUAL_EPSILON 1e-6f /* of the norms that are not given the config's */
#define NO_CLIPPING 1e10    /* which no sound brings a value near */

enum { MOST_SECONDS = 30, SAMPLE_ROWS = 750 /* in a step */, MAX_CHANNELS = 1024 };

static const decoder_sizes defaults = {
    .hidden = 1024, .intermediate = 4096, .layers = 12, .heads = 8};

/* ---- Settings -------------------------------------------------------------------------------- */

static void read_tokens(tower *self) {
    media_traits *traits = &self->made->traits[MEDIUM_AUDIO];
    traits->marker = traits->placeholder = tower_read_token(self, "audio_token", "<|audio|>");
    self->made->audio_start = tower_read_token(self, "boa_token", "<|audio>");
    self->made->audio_end = tower_read_token(self, "eoa_token", "<audio|>");
    self->build.sizes.epsilon = config_number(self->build.config, "rms_norm_eps", 1e-6, 0, 1);
    audio_check_settings(self);
}

/* A saved extractor has the samples, and one that was written by hand the milliseconds. */
static int32_t read_samples(config settings, const char *key, const char *in_ms, double usual) {
    double samples = config_number(settings, in_ms, usual, 1, 64) * MEDIA_AUDIO_RATE / 1000;
    return config_int(settings, key, (int32_t)lround(samples), 16, MEL_MAX_FFT);
}

static void read_frames(tower *self) {
    config settings = self->settings;
    audio_tower *made = &self->made->audio;
    made->frames = FRAMES_AS_USM;
    made->bands = config_int(settings, "feature_size", 128, 1, MEL_MAX_BANDS);
    int32_t window = read_samples(settings, "frame_length", "frame_length_ms", 20), size = 1;
    while (size < window)
        size *= 2;
    made->mel = (mel_settings){MEDIA_AUDIO_RATE,
                               config_bool(settings, "fft_overdrive", false) ? 2 * size : size,
                               window,
                               read_samples(settings, "hop_length", "hop_length_ms", 10),
                               made->bands,
                               MEL_HTK,
                               config_number(settings, "min_frequency", 0, 0, 8000),
                               config_number(settings, "max_frequency", 8000, 1, 8000),
                               .sums_magnitudes = true};
    made->input_scale = (float)config_number(settings, "input_scale_factor", 1, 1e-9, 1e9);
    made->floor = (float)config_number(settings, "mel_floor", 1e-3, 1e-30, 1e9);
    made->chunk_frames = audio_count_frames(made, (size_t)MOST_SECONDS * MEDIA_AUDIO_RATE);
    made->step_chunks = 1;
    self->made->traits[MEDIUM_AUDIO].most_seconds = MOST_SECONDS;
}

/* ---- Layers ---------------------------------------------------------------------------------- */

static view clip(tower *self, view input) {
    float limit =
        (float)config_number(self->build.config, "gradient_clipping", NO_CLIPPING, 0, 1e38);
    if (limit >= NO_CLIPPING)
        return input;
    view output = build_buffer(&self->build, input.width);
    program_add(self->build.code,
                (op){OP_ACTIVATE, input, output, .activate = {ACTIVATION_CLAMP, -limit, limit}});
    return output;
}

/* Into a new buffer; or, with a share, added to the residual stream. */
static view normalize(tower *self, view input, const char *module, float share) {
    builder *build = &self->build;
    const float *gain = checkpoint_gains(build->source, NAME("%s.weight", module),
                                         SHAPE(input.width), 0, share != 0 ? share : 1);
    input = clip(self, input);
    view output = share != 0 ? build->residual : build_buffer(build, input.width);
    build_add_norm(build, input, output, (op_norm){gain, input.width, USUAL_EPSILON, share != 0});
    return output;
}

typedef struct feed_forward {
    const char *before, *up, *down, *after;
} feed_forward;

#define FEED_FORWARD(name)                                                            \
    ((feed_forward){name ".pre_layer_norm", name ".ffw_layer_1", name ".ffw_layer_2", \
                    name ".post_layer_norm"})

static void add_feed_forward(tower *self, feed_forward names, activation_kind function) {
    builder *build = &self->build;
    int32_t hidden = build->sizes.hidden;
    view inner =
        gemma4_apply(self, normalize(self, build->residual, names.before, 0), names.up, 4 * hidden);
    tower_activate(self, inner, (op_activate){function});
    normalize(self, gemma4_apply(self, inner, names.down, hidden), names.after,
              (float)config_number(build->config, "residual_weight", 0.5, 1e-6, 1e6));
}

/* The queries take the keys' scale too. A GGUF holds the softplus of what transformers does. */
static op_activate read_scales(builder *build, double key_scale) {
    decoder_sizes sizes = build->sizes;
    const float *stored =
        checkpoint_floats(build->source, NAME("self_attn.per_dim_scale"), SHAPE(sizes.head_size));
    float *gain = BUILD_ARRAY(build, sizes.hidden, float);
    for (int32_t i = 0; stored && gain && i < sizes.hidden; i++) {
        double value = stored[i % sizes.head_size];
        value = build->source->gguf || value > 20 ? value : log1p(exp(value));
        gain[i] = (float)(value * key_scale / sqrt(sizes.head_size) / M_LN2);
    }
    return (op_activate){ACTIVATION_AFFINE, .gain = gain,
                         .bias = BUILD_ARRAY(build, sizes.hidden, float)};
}

/* transformers works in blocks, whose size shifts the positions that distances are given. */
static op_nearby read_keys(tower *self, double key_scale) {
    builder *build = &self->build;
    config settings = build->config;
    int32_t hidden = build->sizes.hidden;
    int32_t rows = config_int(settings, "attention_context_left", 13, 2, NEARBY_MAX_ROWS + 1) - 1;
    int32_t block = config_int(settings, "attention_chunk_size", 12, 1, BUILD_MAX_WIDTH);
    if (config_int(settings, "attention_context_right", 0, 0, INT32_MAX))
        config_refuse(settings, "attention_context_right", "ingle runs this encoder with 0");
    audio_tower *made = &self->made->audio;
    relative_keys keys = {
        tower_linear(self, "self_attn.relative_k_proj", hidden, hidden, false).matrix,
        BUILD_ARRAY(build, rows * hidden, float), rows, (block + rows) / 2 - rows,
        (float)(1 / key_scale)};
    if (checkpoint_ok(build->source))
        made->keys[made->key_count++] = keys;
    return (op_nearby){keys.terms, rows, build->sizes.head_size,
                       (float)config_number(settings, "attention_logit_cap", 50, 1e-3, 80)};
}

static void add_attention(tower *self) {
    static const char *const parts[] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    builder *build = &self->build;
    int32_t hidden = build->sizes.hidden;
    double key_scale = log1p(M_E) / M_LN2;
    view input = normalize(self, build->residual, "norm_pre_attn", 0);
    view heads = build_buffer(build, 3 * hidden), mixed = build_buffer(build, hidden);
    for (int32_t i = 0; i < 3; i++)
        gemma4_project(self, input, parts[i], view_slice(heads, i * hidden, hidden), EVERY_ROW);
    tower_activate(self, view_slice(heads, 0, hidden), read_scales(build, key_scale));
    program_add(build->code, (op){OP_NEARBY, heads, mixed, .nearby = read_keys(self, key_scale)});
    normalize(self, gemma4_apply(self, mixed, "self_attn.post", hidden), "norm_post_attn", 1);
}

static op_nearby read_filter(builder *build) {
    int32_t hidden = build->sizes.hidden;
    int32_t taps = config_int(build->config, "conv_kernel_size", 5, 1, NEARBY_MAX_ROWS);
    tensor_shape in_mlx = SHAPE(hidden, taps, 1);
    bool is_mlx = checkpoint_has_shape(build->source, NAME(FILTER), in_mlx);
    const float *stored =
        checkpoint_floats_as(build->source, NAME(FILTER), is_mlx ? in_mlx : SHAPE(hidden, 1, taps),
                             EVERY_ROW, NAME(FILTER), in_mlx);
    float *terms = BUILD_ARRAY(build, taps * hidden, float);
    for (int32_t i = 0; stored && terms && i < taps * hidden; i++)
        terms[i] = stored[i % hidden * taps + taps - 1 - i / hidden];
    return (op_nearby){terms, taps};
}

static void add_convolution(tower *self, activation_kind function) {
    builder *build = &self->build;
    int32_t hidden = build->sizes.hidden;
    view both = gemma4_apply(self, build_norm(build, "lconv1d.pre_layer_norm"),
                             "lconv1d.linear_start", 2 * hidden);
    view values = view_slice(both, 0, hidden), mixed = build_buffer(build, hidden);
    program_add(build->code, (op){OP_GATE, values, values, .gate = {GATE_SIGMOID},
                                  .extra = view_slice(both, hidden, hidden)});
    program_add(build->code, (op){OP_NEARBY, values, mixed, .nearby = read_filter(build)});
    mixed = tower_rms_norm(self, clip(self, mixed), "lconv1d.conv_norm");
    tower_activate(self, mixed, (op_activate){function});
    program_add(build->code, (op){OP_ADD, gemma4_apply(self, mixed, "lconv1d.linear_end", hidden),
                                  build->residual});
}

/* ---- The encoders ---------------------------------------------------------------------------- */

static void subsample(tower *self, size_t index, const char *convolution, const char *gains) {
    builder *build = &self->build;
    json_object *list = json_get(build->config.object, CHANNELS_KEY);
    int32_t channels =
        json_length(list) == 2 ? json_object_get_int(json_object_array_get_idx(list, index)) : 0;
    if (channels < 1 || channels > MAX_CHANNELS) {
        config_refuse(build->config, CHANNELS_KEY, "it must be two numbers from 1 to 1024");
        channels = 1;
    }
    view rows = audio_convolve(self, convolution, channels, false);
    op_layer_norm norm = {checkpoint_gains(build->source, NAME("%s", gains), SHAPE(channels), 0, 1),
                          BUILD_ARRAY(build, channels, float), (float)build->sizes.epsilon};
    program_add(build->code, (op){OP_LAYER_NORM, rows, rows, .layer_norm = norm});
    audio_end_stage(self, tower_activate(self, rows, (op_activate){ACTIVATION_CLAMP, 0, INFINITY}));
}

static void embed(tower *self, view rows) {
    tower_enter(self, ROOTS("embed_audio."), "embedding_projection.weight");
    audio_end_stage(self, tower_apply(self, tower_rms_norm(self, rows, NULL),
                                      "embedding_projection", self->width, false));
}

#define STEM "subsample_conv_projection."

void gemma4_audio_build(tower *self) {
    builder *build = &self->build;
    tower_read_sizes(self, defaults, "hidden_size");
    read_tokens(self);
    read_frames(self);
    build_assume(build, "use_clipped_linears", "true");
    build_assume(build, CHANNELS_KEY, "[128, 32]");
    activation_kind function = build_read_activation(build->config, "hidden_act", "silu");
    self->made->audio.keys = BUILD_ARRAY(build, build->sizes.layers, relative_keys);

    tower_enter(self, ROOTS("audio_tower."), STEM "layer0.conv.weight");
    subsample(self, 0, STEM "layer0.conv", STEM "layer0.norm.weight");
    subsample(self, 1, STEM "layer1.conv", STEM "layer1.norm.weight");
    build->residual = tower_apply(self, audio_begin_body(self), STEM "input_proj_linear",
                                  build->sizes.hidden, false);
    while (build_next_layer(build)) {
        add_feed_forward(self, FEED_FORWARD("feed_forward1"), function);
        add_attention(self);
        add_convolution(self, function);
        add_feed_forward(self, FEED_FORWARD("feed_forward2"), function);
        build->residual = normalize(self, build->residual, "norm_out", 0);
    }
    embed(self, tower_apply(self, build->residual, "output_proj",
                            build_read_width(build, "output_proj_dims", 1536), true));
}

void gemma4_unified_audio_build(tower *self) {
    audio_tower *made = &self->made->audio;
    read_tokens(self);
    made->bands = config_int(self->build.config, "audio_embed_dim", 640, 16, MEDIA_AUDIO_RATE);
    if (config_int(self->settings, "audio_samples_per_token", made->bands, 1, INT32_MAX) !=
        made->bands)
        config_refuse(self->settings, "audio_samples_per_token", "it must be audio_embed_dim");
    made->chunk_frames = SAMPLE_ROWS;
    made->step_chunks = 1;
    embed(self, audio_begin_stage(self, made->bands));
}
