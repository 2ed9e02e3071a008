/* The steps that audio families share. */
#include "models/vision/tower.h"

#include "base/memory.h"

view audio_begin_stage(tower *self, int32_t width) {
    builder *build = &self->build;
    audio_tower *made = &self->made->audio;
    build->code = &made->stages[made->convolutions];
    build->code->may_round_floats = true;
    view input = build_buffer(build, width);
    program_add(build->code, (op){OP_INPUT, .output = input, .port = {PORT_FRAMES}});
    return input;
}

void audio_end_stage(tower *self, view result) {
    program_add(self->build.code, (op){OP_OUTPUT, result, .port = {PORT_FEATURES}});
}

view audio_convolve(tower *self, const char *module, int32_t channels, bool bias) {
    audio_tower *made = &self->made->audio;
    made->channels[0] = 1;
    kernel_shape shape = {channels, made->channels[made->convolutions], 0, AUDIO_KERNEL_SIDE};
    view windows = audio_begin_stage(self, shape.side * shape.side * shape.channels);
    made->channels[++made->convolutions] = channels;
    return build_matmul(&self->build, windows, tower_convolution(self, module, shape, bias));
}

view audio_begin_body(tower *self) {
    const audio_tower *made = &self->made->audio;
    return audio_begin_stage(self, audio_halve(made->bands, made->convolutions) *
                                       made->channels[made->convolutions]);
}

void audio_check_settings(tower *self) {
    static const char *const zeros[] = {"dither", "preemphasis", "padding_value"};
    static const char *const absent[] = {"per_bin_mean", "per_bin_stddev"};
    config settings = self->settings;
    if (config_int(settings, "sampling_rate", MEDIA_AUDIO_RATE, 1, INT32_MAX) != MEDIA_AUDIO_RATE)
        config_refuse(settings, "sampling_rate", "ingle runs audio encoders at 16000");
    for (size_t i = 0; i < COUNT_OF(zeros); i++)
        if (config_number(settings, zeros[i], 0, -1e9, 1e9) != 0)
            config_refuse(settings, zeros[i], "ingle runs audio encoders with 0");
    for (size_t i = 0; i < COUNT_OF(absent); i++)
        if (config_has(settings, absent[i]))
            config_refuse(settings, absent[i], "ingle runs audio encoders without it");
}
