#include "api/sensing.h"

#include "api/placement.h"
#include "base/error.h"
#include "base/memory.h"
#include "image/image.h"
#include "models/audio/audio_tower.h"

#include <stdio.h>
#include <string.h>

enum { FEATURE_BYTES = 256 << 20, LEAST_ROWS = 1024 };

static step_limits limits_of(const senses *half, medium kind, int32_t stage, int32_t rows) {
    return kind == MEDIUM_IMAGE ? vision_limits(half, MIN(rows, senses_describe(half)->most_rows))
                                : audio_limits(senses_audio((senses *)half), stage);
}

/* If a program cannot be measured, the first item hears of the reason. */
uint64_t sensing_bytes(const senses *half, backend *device, int32_t rows) {
    uint64_t bytes = senses_weight_bytes(half);
    const program *code;
    for (medium kind = 0; kind < MEDIUM_COUNT; kind++)
        for (int32_t stage = 0; (code = senses_stage(half, kind, stage)); stage++) {
            step_limits limits = limits_of(half, kind, stage, rows);
            uint64_t tokens = (uint64_t)limits.pages * (uint64_t)limits.page_size;
            backend_needs needs;
            if (device->type->measure(device, code, &limits, &needs, NULL))
                bytes += needs.scratch_bytes + needs.cache_bytes_per_token * tokens;
        }
    return bytes;
}

static void close_stage(sensing_stage *stage) {
    backend_close(stage->device);
    stage->device = NULL;
}

void sensing_stop(sensing *self) {
    for (medium kind = 0; kind < MEDIUM_COUNT; kind++)
        for (size_t i = 0; i < MEDIA_MAX_STAGES; i++)
            close_stage(&self->stages[kind][i]);
}

static uint64_t weight_bytes_of(const program *code) {
    uint64_t bytes = 0;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++) {
        const weight *matrices[MATMUL_MAX_PARTS];
        for (int32_t i = op_weights(source, matrices); i-- > 0;)
            bytes += weight_bytes(matrices[i]);
    }
    return bytes;
}

static bool open_stage(sensing *self, const char *name, medium kind, int32_t index, int32_t rows,
                       ingle_error *error) {
    sensing_stage *stage = &self->stages[kind][index];
    const program *code = senses_stage(self->half, kind, index);
    ingle_model_options options = {name, self->threads, .memory_utilization = 1,
                                   .gpu_memory_bytes = self->memory_cap};
    placement where = {.options = &options,
                       .code = code,
                       .info = &(ingle_model_info){.weight_bytes = weight_bytes_of(code)},
                       .keeps_limits = true,
                       .limits = limits_of(self->half, kind, index, rows)};
    if (stage->device && where.limits.tokens == stage->limits.tokens &&
        where.limits.sequences == stage->limits.sequences)
        return true;
    close_stage(stage);
    bool ok = placement_choose(&where, error);
    *stage = (sensing_stage){where.device, where.limits};
    if (!ok)
        close_stage(stage);
    return ok;
}

/* The CPU takes a program for which a GPU has no room, or lacks an op of audio's. */
static bool open_anywhere(sensing *self, medium kind, int32_t index, int32_t rows,
                          ingle_error *error) {
    ingle_error fault = {0};
    if (open_stage(self, self->device_name, kind, index, rows, &fault))
        return true;
    bool moves = !backend_is_host(backend_find(self->device_name, NULL)) &&
                 (fault.status == INGLE_ERROR_MEMORY ||
                  (fault.status == INGLE_ERROR_UNSUPPORTED && kind == MEDIUM_AUDIO));
    return (moves ? open_stage(self, backend_cpu.name, kind, index, rows, error)
                  : error_pass(&fault, error)) ||
           error_prefix(error, "cannot load the %s encoder",
                        kind == MEDIUM_AUDIO ? "audio" : "image");
}

/* An image that is smaller than one that went to the CPU may fit on the GPU. */
static bool suits_image(const sensing *self, int32_t rows) {
    const backend *device = self->stages[MEDIUM_IMAGE]->device;
    return device && (rows == self->rows ||
                      (rows < self->rows && device->type == backend_find(self->device_name, NULL)));
}

/* Leaves room for larger images if memory allows, so that it is seldom compiled again. */
static bool prepare_for_image(sensing *self, int32_t rows, ingle_error *error) {
    if (suits_image(self, rows))
        return true;
    int32_t roomy = LEAST_ROWS;
    while (roomy < rows)
        roomy *= 2;
    self->rows = MIN(roomy, senses_describe(self->half)->most_rows);
    if (self->rows > rows && open_stage(self, self->device_name, MEDIUM_IMAGE, 0, self->rows, NULL))
        return true;
    self->rows = rows;
    return open_anywhere(self, MEDIUM_IMAGE, 0, rows, error);
}

static bool prepare_for_audio(sensing *self, ingle_error *error) {
    bool ok = audio_prepare(senses_audio(self->half), error);
    for (int32_t i = 0; ok && senses_stage(self->half, MEDIUM_AUDIO, i); i++)
        ok = open_anywhere(self, MEDIUM_AUDIO, i, 0, error);
    return ok;
}

typedef struct stage_user {
    const sensing_stage *stages;
    encoder *thread;
} stage_user;

static stage_runner runner_of(void *argument, int32_t index) {
    const stage_user *user = argument;
    const sensing_stage *stage = &user->stages[index];
    return encoder_runner(user->thread, backend_runner(stage->device), stage->limits);
}

static bool has_copies(const sensing *self, medium kind) {
    bool has = true;
    for (int32_t i = 0; senses_stage(self->half, kind, i); i++)
        has &= self->stages[kind][i].device && self->stages[kind][i].device->needs_no_files;
    return has;
}

static bool encode(void *argument, encoder *thread, const media_item *item, int32_t rows,
                   float *features, ingle_error *error) {
    sensing *self = argument;
    stage_user user = {self->stages[item->kind], thread};
    bool is_audio = item->kind == MEDIUM_AUDIO;
    bool had_copies = has_copies(self, item->kind) && (is_audio || suits_image(self, rows));
    bitmap pixels = {0};
    bool ok = is_audio
                  ? prepare_for_audio(self, error) &&
                        audio_encode(senses_audio(self->half), item,
                                     (stage_runners){runner_of, &user}, features,
                                     senses_describe(self->half)[MEDIUM_AUDIO].feature_width, error)
                  : prepare_for_image(self, rows, error) && image_decode(item, &pixels, error) &&
                        vision_encode(self->half, &pixels, runner_of(&user, 0), features, error);
    free(pixels.pixels);
    if (!had_copies && !senses_check_files(self->half, error)) {
        self->files_changed = true;
        return false;
    }
    if (!ok && error->status == INGLE_ERROR_DEVICE)
        sensing_stop(self);
    return ok;
}

static bool lay_out(void *argument, const media_item *item, media_layout *layout,
                    ingle_error *error) {
    return senses_lay_out(((const sensing *)argument)->half, item, layout, NULL, error);
}

encoder_options sensing_start(sensing *self, senses *half, const backend *device,
                              const char *device_name, int32_t threads) {
    self->half = half;
    self->threads = threads;
    self->memory_cap = device->memory_cap;
    snprintf(self->device_name, sizeof self->device_name, "%s", device_name);
    bool is_host = backend_is_host(backend_find(device_name, NULL));
    return (encoder_options){encode, lay_out, self, senses_describe(half), is_host, FEATURE_BYTES};
}

bool sensing_check_files(const sensing *self, ingle_error *error) {
    return !self->files_changed || senses_check_files(self->half, error);
}
