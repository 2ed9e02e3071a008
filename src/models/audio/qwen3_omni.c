/* Qwen3-Omni's AuT: Whisper's frames, three convolutions on each second of them, and Whisper's
 * layers within windows of several seconds. */
#include "models/vision/tower.h"

#include "base/memory.h"

enum { CHUNK_FRAMES = 100, MAX_STEP_CHUNKS = 1024, MAX_CHANNELS = 4096 };

static void read_frames(tower *self) {
    config settings = self->build.config;
    audio_tower *made = &self->made->audio;
    audio_check_settings(self);
    made->frames = FRAMES_AS_WHISPER;
    made->bands = config_int(settings, "num_mel_bins", 128, 1, MEL_MAX_BANDS);
    made->mel = mel_whisper_settings(made->bands);
    if (config_int(self->settings, "n_fft", WHISPER_WINDOW, 1, INT32_MAX) != WHISPER_WINDOW)
        config_refuse(self->settings, "n_fft", "ingle runs this encoder with 400");
    if (config_int(self->settings, "hop_length", WHISPER_HOP, 1, INT32_MAX) != WHISPER_HOP)
        config_refuse(self->settings, "hop_length", "ingle runs this encoder with 160");
    /* transformers counts 13 rows for a chunk, whatever its size. */
    if (config_int(settings, "n_window", CHUNK_FRAMES / 2, 1, INT32_MAX) != CHUNK_FRAMES / 2)
        config_refuse(settings, "n_window", "ingle runs this encoder with 50");
    made->chunk_frames = CHUNK_FRAMES;
    made->step_chunks =
        config_int(settings, "n_window_infer", 800, CHUNK_FRAMES, CHUNK_FRAMES * MAX_STEP_CHUNKS) /
        CHUNK_FRAMES;
    made->bands_come_first = made->has_positions = true;
}

static void read_sizes(builder *build) {
    decoder_sizes *sizes = &build->sizes;
    sizes->hidden = build_read_width(build, "d_model", 1280);
    sizes->intermediate = build_read_width(build, "encoder_ffn_dim", 5120);
    sizes->layers = build->kept_layers =
        config_int(build->config, "encoder_layers", 32, 1, BUILD_MAX_LAYERS);
    sizes->heads = sizes->kv_heads =
        config_int(build->config, "encoder_attention_heads", 20, 1, BUILD_MAX_HEADS);
    sizes->head_size = sizes->hidden / sizes->heads;
    build_check_heads(build);
}

void qwen3_omni_audio_build(tower *self) {
    static const char *const convolutions[] = {"conv2d1", "conv2d2", "conv2d3"};
    builder *build = &self->build;
    media_traits *traits = &self->made->traits[MEDIUM_AUDIO];
    traits->marker = traits->placeholder = tower_read_token(self, "audio_token", "<|audio_pad|>");
    traits->opening = tower_read_token(self, "audio_bos_token", "<|audio_start|>");
    traits->closing = tower_read_token(self, "audio_eos_token", "<|audio_end|>");
    read_frames(self);
    read_sizes(build);
    int32_t hidden = build->sizes.hidden;
    int32_t channels = config_int(build->config, "downsample_hidden_size", 480, 1, MAX_CHANNELS);
    activation_kind function = build_read_activation(build->config, "activation_function", "gelu");
    if (build_read_width(build, "output_dim", 3584) != self->width)
        config_refuse(build->config, "output_dim", "it must be the language model's hidden_size");

    tower_enter(self, ROOTS("audio_tower."), "conv2d1.weight");
    for (size_t i = 0; i < COUNT_OF(convolutions); i++)
        audio_end_stage(self,
                        tower_activate(self, audio_convolve(self, convolutions[i], channels, true),
                                       (op_activate){ACTIVATION_GELU_ERF}));
    view input = audio_begin_body(self);
    build->residual = build_buffer(build, hidden);
    program_add(build->code, (op){OP_INPUT, .output = build->residual, .port = {PORT_POSITIONS}});
    build_add_matmul(build, input, tower_linear(self, "conv_out", hidden, input.width, false),
                     NULL);
    vit_attention attention = {"self_attn", "out_proj", .input_bias = true, .output_bias = true};
    while (build_next_layer(build)) {
        tower_attention(
            self, tower_layer_norm(self, build->residual, "self_attn_layer_norm", TORCH_EPSILON),
            &attention);
        tower_mlp(self, tower_layer_norm(self, build->residual, "final_layer_norm", TORCH_EPSILON),
                  "fc1", "fc2", function);
    }
    view rows = tower_layer_norm(self, build->residual, "ln_post", TORCH_EPSILON);
    rows = tower_apply(self, rows, "proj1", hidden, true);
    tower_activate(self, rows, (op_activate){function});
    audio_end_stage(self, tower_apply(self, rows, "proj2", self->width, true));
}
