#include "api/seeing.h"

#include "api/placement.h"
#include "base/error.h"
#include "base/memory.h"

#include <stdio.h>
#include <string.h>

enum { FEATURE_BYTES = 256 << 20, LEAST_ROWS = 1024 };

uint64_t seeing_bytes(const vision *half, backend *device, int32_t rows) {
    step_limits limits = vision_limits(half, MIN(rows, vision_describe(half)->most_rows));
    backend_needs needs;
    if (!device->type->measure(device, vision_program(half), &limits, &needs, NULL))
        return vision_weight_bytes(half); /* the first image hears of the reason */
    return vision_weight_bytes(half) + needs.scratch_bytes +
           needs.cache_bytes_per_token * (uint64_t)limits.pages * (uint64_t)limits.page_size;
}

void seeing_stop(seeing *self) {
    backend_close(self->device);
    self->device = NULL;
}

static bool open_device(seeing *self, const char *name, int32_t rows, ingle_error *error) {
    ingle_model_options options = {name, self->threads, .memory_utilization = 1,
                                   .gpu_memory_bytes = self->memory_cap};
    placement where = {.options = &options,
                       .code = vision_program(self->half),
                       .info = &(ingle_model_info){.weight_bytes = vision_weight_bytes(self->half)},
                       .keeps_limits = true,
                       .limits = vision_limits(self->half, rows)};
    self->rows = rows;
    if (self->device && memcmp(&where.limits, &self->limits, sizeof where.limits) == 0)
        return true;
    seeing_stop(self);
    bool ok = placement_choose(&where, error);
    self->device = where.device;
    self->limits = where.limits;
    if (!ok)
        seeing_stop(self);
    return ok;
}

/* A smaller image may fit on the GPU. */
static bool is_on_a_stand_in(const seeing *self, int32_t rows) {
    return rows < self->rows && self->device->type != backend_find(self->device_name, NULL);
}

/* Leaves room for larger images if memory allows, so that it is seldom compiled again. The CPU
 * takes an image for which a GPU has no room. */
static bool prepare(seeing *self, int32_t rows, ingle_error *error) {
    if (self->device && rows <= self->rows && !is_on_a_stand_in(self, rows))
        return true;
    int32_t roomy = LEAST_ROWS;
    while (roomy < rows)
        roomy *= 2;
    roomy = MIN(roomy, vision_describe(self->half)->most_rows);
    const char *name = self->device_name;
    ingle_error fault = {0};
    if ((roomy > rows && open_device(self, name, roomy, NULL)) ||
        open_device(self, name, rows, &fault))
        return true;
    bool is_full = fault.status == INGLE_ERROR_MEMORY && !backend_is_host(backend_find(name, NULL));
    *error = is_full ? *error : fault;
    return (is_full && open_device(self, backend_cpu.name, rows, error)) ||
           error_prefix(error, "cannot load the image encoder");
}

static bool encode(void *argument, encoder *thread, const image *picture, int32_t rows,
                   float *features, ingle_error *error) {
    seeing *self = argument;
    bitmap pixels = {0};
    bool had_copies = self->device && self->device->needs_no_files && rows <= self->rows &&
                      !is_on_a_stand_in(self, rows);
    bool ok = prepare(self, rows, error) && image_decode(picture, &pixels, error) &&
              vision_encode(self->half, &pixels,
                            encoder_runner(thread, backend_runner(self->device), self->limits),
                            features, error);
    free(pixels.pixels);
    if (!had_copies && !vision_check_files(self->half, error)) {
        self->files_changed = true;
        return false;
    }
    if (!ok && error->status == INGLE_ERROR_DEVICE)
        seeing_stop(self);
    return ok;
}

static bool lay_out(void *argument, const image *picture, vision_layout *layout,
                    ingle_error *error) {
    const seeing *self = argument;
    return vision_lay_out(self->half, picture->width, picture->height, layout, NULL, error);
}

encoder_options seeing_start(seeing *self, const vision *half, const backend *device,
                             const char *device_name, int32_t threads) {
    self->half = half;
    self->threads = threads;
    self->memory_cap = device->memory_cap;
    snprintf(self->device_name, sizeof self->device_name, "%s", device_name);
    bool is_host = backend_is_host(backend_find(device_name, NULL));
    return (encoder_options){encode, lay_out, self, *vision_describe(half), is_host, FEATURE_BYTES};
}

bool seeing_check_files(const seeing *self, ingle_error *error) {
    return !self->files_changed || vision_check_files(self->half, error);
}
