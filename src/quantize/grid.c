#include "quantize/grid.h"

#include "base/memory.h"

enum { LANES = 8, TRIMS = 4, REFITS = 2 };

typedef struct search {
    weight_format format;
    const float *values, *importance;
    grid best;
    float least_error;
} search;

/* Has a fixed inner loop and no branches, so that compilers vectorize it. */
static float affine_error(const search *self, grid points) {
    float top = (float)((1 << format_bits(self->format)) - 1), sums[LANES] = {0}, total = 0;
    for (int32_t at = 0; at < self->format.group; at += LANES)
        for (int32_t i = 0; i < LANES; i++) {
            float offset = self->values[at + i] - points.bias, steps = offset * points.inverse;
            float clamped = (fabsf(steps) - fabsf(steps - top) + top) / 2;
            float error = offset - points.scale * (clamped + 0x1p23f - 0x1p23f);
            sums[i] += self->importance[at + i] * error * error;
        }
    for (int32_t i = 0; i < LANES; i++)
        total += sums[i];
    return total;
}

static float float_error(const search *self, grid points) {
    float total = 0;
    for (int32_t i = 0; i < self->format.group; i++) {
        float value = self->values[i];
        float error =
            value - grid_value(self->format, &points, grid_code(self->format, &points, value));
        total += self->importance[i] * error * error;
    }
    return total;
}

static void consider(search *self, grid points) {
    points.inverse = fabsf(points.scale) > 1e-30f ? 1 / points.scale : 0;
    float error =
        format_mode(self->format) ? float_error(self, points) : affine_error(self, points);
    if (error < self->least_error || isinf(self->least_error)) {
        self->best = points;
        self->least_error = error;
    }
}

static float narrow(float_type type, float value) {
    uint8_t stored[sizeof value];
    float_store(type, stored, 0, value);
    return float_load(type, stored, 0);
}

static void consider_affine(search *self, float scale, float bias) {
    consider(self, (grid){narrow(self->format.type, scale), narrow(self->format.type, bias)});
}

/* The least-squares line through the best grid's codes. */
static void refit(search *self) {
    double mass = 0, codes = 0, values = 0, squares = 0, products = 0;
    for (int32_t i = 0; i < self->format.group; i++) {
        double share = self->importance[i], value = self->values[i];
        double code = grid_code(self->format, &self->best, self->values[i]);
        mass += share;
        codes += share * code;
        values += share * value;
        squares += share * code * code;
        products += share * code * value;
    }
    double spread = mass * squares - codes * codes;
    if (!(spread > 0))
        return;
    double scale = (mass * products - codes * values) / spread;
    consider_affine(self, (float)scale, (float)((values - scale * codes) / mass));
}

/* Trims each end of the range by quarters of a step. */
static void search_affine(search *self, float low, float high) {
    float top = (float)((1 << format_bits(self->format)) - 1), quarter = (high - low) / top / 4;
    for (int from = 0; from < TRIMS; from++)
        for (int to = 0; to < TRIMS; to++)
            consider_affine(self, (high - low - quarter * (float)(from + to)) / top,
                            low + quarter * (float)from);
    for (int i = 0; i < REFITS; i++)
        refit(self);
}

/* Tries the scales around the one that just holds the largest value. */
static void search_floats(search *self, float largest) {
    float wanted = largest / (self->format.id == FORMAT_MXFP8 ? 448.0f : 6.0f);
    if (self->format.id == FORMAT_NVFP4) {
        int32_t nearest = float_to_e4m3(wanted);
        for (int32_t code = MAX(nearest - 2, 1); code <= MIN(nearest + 6, 0x7E); code++)
            consider(self, (grid){float_from_e4m3((uint8_t)code), .scale_code = (uint8_t)code});
        return;
    }
    int32_t below = (int32_t)MIN(float_to_bits(wanted) >> 23, 253);
    for (int32_t code = below; code <= below + 1; code++)
        consider(self, (grid){float_from_e8m0((uint8_t)code), .scale_code = (uint8_t)code});
}

grid grid_choose(weight_format format, const float *values, const float *importance) {
    search self = {format, values, importance, .least_error = INFINITY};
    float low = values[0], high = values[0];
    for (int32_t i = 1; i < format.group; i++) {
        low = MIN(low, values[i]);
        high = MAX(high, values[i]);
    }
    if (format_mode(format) == MODE_AFFINE)
        search_affine(&self, low, high);
    else
        search_floats(&self, MAX(fabsf(low), fabsf(high)));
    return self.best;
}

weight_row grid_write_row(weight_format format, const grid *grids, const uint8_t *codes,
                          size_t columns, uint8_t *room) {
    size_t bits = (size_t)format_bits(format), groups = columns / (size_t)format.group;
    uint8_t *scales = room + columns * bits / 8,
            *biases = scales + groups * float_bytes(format.type);
    for (size_t at = 0; at < columns; at += 8) {
        uint64_t word = 0;
        for (size_t i = 0; i < 8; i++)
            word |= (uint64_t)codes[at + i] << i * bits;
        memcpy(room + at / 8 * bits, &word, bits);
    }
    for (size_t i = 0; i < groups; i++)
        if (format_mode(format) == MODE_AFFINE) {
            float_store(format.type, scales, i, grids[i].scale);
            float_store(format.type, biases, i, grids[i].bias);
        } else {
            scales[i] = grids[i].scale_code;
        }
    return (weight_row){room, scales, format_mode(format) == MODE_AFFINE ? biases : NULL};
}
