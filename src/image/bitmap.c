/* Pillow's resizing: a pass along each axis in fixed point, each rounded to bytes. */
#include "image/bitmap.h"

#include "base/memory.h"

#include <math.h>
#include <string.h>

enum {
    PRECISION = 22, /* bits after the point in a weight */
    LANES = 16,
    BAND_ROWS = 16,
    BAND_BYTES = BAND_ROWS * 3,
};

static double box(double x) {
    return x > -0.5 && x <= 0.5;
}

static double triangle(double x) {
    return fmax(1 - fabs(x), 0);
}

static double sinc(double x) {
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double hamming(double x) {
    x = fabs(x);
    return x == 0 ? 1 : x >= 1 ? 0 : sinc(x) * (0.54f + 0.46f * cos(x * M_PI));
}

static double cubic(double x) {
    x = fabs(x);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static double lanczos(double x) {
    return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0;
}

static const struct {
    double (*at)(double x);
    double support;
} filters[] = {
    [RESAMPLE_LANCZOS] = {lanczos, 3}, [RESAMPLE_BILINEAR] = {triangle, 1},
    [RESAMPLE_BICUBIC] = {cubic, 2},   [RESAMPLE_BOX] = {box, 0.5},
    [RESAMPLE_HAMMING] = {hamming, 1},
};

/* They round differently. */
typedef enum resizer { RESIZER_PILLOW, RESIZER_TORCH } resizer;

/* In halves, as every processor's base instructions multiply 16 bits quickly. */
typedef struct weight {
    int16_t low, high;
} weight;

/* The places along an axis from which one place of the result is made. */
typedef struct window {
    int32_t first, count;
    weight *weights;
} window;

static weight weight_of(double share, int bits) {
    int32_t fixed =
        (int32_t)(share * (1 << bits) + (share < 0 ? -0.5 : 0.5)) * (1 << (PRECISION - bits));
    int16_t low = (int16_t)fixed;
    return (weight){low, (int16_t)((fixed - low) / 65536)};
}

/* With their weights after them (free), which are rounded to `bits` after the point. */
static window *plan_windows(int32_t from, int32_t to, resampling filter, int bits) {
    double scale = (double)from / to, stretch = fmax(scale, 1);
    double support = filter == RESAMPLE_NEAREST ? 0 : filters[filter].support * stretch;
    size_t most = (size_t)ceil(support) * 2 + 1;
    window *windows = mem_array(to, sizeof *windows + most * sizeof(weight));
    double *shares = mem_array(most, sizeof *shares);
    if (!windows || !shares) {
        free(windows);
        free(shares);
        return NULL;
    }
    double nearest = scale / 2; /* a running sum, whose rounding decides ties */
    for (int32_t i = 0; i < to; i++) {
        window *each = &windows[i];
        each->weights = (weight *)(windows + to) + i * most;
        if (filter == RESAMPLE_NEAREST) {
            each->first = MIN((int32_t)nearest, from - 1);
            each->weights[each->count++] = weight_of(1, bits);
            nearest += scale;
            continue;
        }
        double center = (i + 0.5) * scale, total = 0;
        each->first = MAX((int32_t)(center - support + 0.5), 0);
        each->count = MIN((int32_t)(center + support + 0.5), from) - each->first;
        for (int32_t k = 0; k < each->count; k++) {
            shares[k] = filters[filter].at((k + each->first - center + 0.5) * (1 / stretch));
            total += shares[k];
        }
        for (int32_t k = 0; k < each->count; k++)
            each->weights[k] = weight_of(total == 0 ? shares[k] : shares[k] / total, bits);
    }
    free(shares);
    return windows;
}

/* PyTorch's weights have as many bits as let the largest fit in an int16_t. */
static window *plan_windows_as(int32_t from, int32_t to, resampling filter, resizer like) {
    window *windows = plan_windows(from, to, filter, PRECISION);
    if (!windows || like == RESIZER_PILLOW)
        return windows;
    int32_t largest = 0;
    for (int32_t i = 0; i < to; i++)
        for (int32_t k = 0; k < windows[i].count; k++)
            largest = MAX(largest, windows[i].weights[k].high * 65536 + windows[i].weights[k].low);
    int bits = PRECISION;
    while (ldexp(largest, bits - PRECISION) + 0.5 >= 1 << 15)
        bits--;
    free(windows);
    return plan_windows(from, to, filter, bits);
}

static inline __attribute__((always_inline)) void
blend_lanes(const uint8_t *line, size_t stride, window taps, int lanes, uint8_t *restrict out) {
    uint32_t low[LANES] = {0}; /* these wrap, but their sum fits */
    uint16_t high[LANES] = {0};
    for (int32_t k = 0; k < taps.count; k++, line += stride) {
        weight tap = taps.weights[k];
        for (int i = 0; i < lanes; i++) {
            low[i] += (uint32_t)((int16_t)line[i] * tap.low);
            high[i] += (uint16_t)(line[i] * tap.high);
        }
    }
    for (int i = 0; i < lanes; i++) {
        uint32_t sum = low[i] + ((uint32_t)high[i] << 16) + (1 << (PRECISION - 1));
        int16_t level = (int16_t)((int32_t)sum >> PRECISION);
        level = (int16_t)MAX(level, 0);
        out[i] = (uint8_t)MIN(level, 255);
    }
}

/* A weighted sum of lines that have `size` bytes each. */
static void blend(const uint8_t *lines, size_t size, window taps, uint8_t *out) {
    const uint8_t *first = lines + taps.first * size;
    size_t at = 0;
    for (; at + LANES <= size; at += LANES)
        blend_lanes(first + at, size, taps, LANES, out + at);
    if (at < size)
        blend_lanes(first + at, size, taps, (int)(size - at), out + at);
}

static bool resize_down(const bitmap *source, const window *windows, const bitmap *result) {
    size_t size = (size_t)source->width * 3;
    for (int32_t y = 0; y < result->height; y++)
        blend(source->pixels, size, windows[y], result->pixels + y * size);
    return true;
}

/* A band of rows is transposed, so that its columns are lines. */
static bool resize_across(const bitmap *source, const window *windows, const bitmap *result) {
    uint8_t *band = mem_array(source->width, BAND_BYTES), column[BAND_BYTES];
    if (!band)
        return false;
    size_t from = source->width, to = result->width, height = source->height;
    for (size_t top = 0; top < height; top += BAND_ROWS) {
        size_t rows = MIN(height - top, BAND_ROWS);
        const uint8_t *in = source->pixels + top * from * 3;
        uint8_t *out = result->pixels + top * to * 3;
        for (size_t x = 0; x < from; x++)
            for (size_t y = 0; y < rows; y++)
                memcpy(band + x * BAND_BYTES + y * 3, in + (y * from + x) * 3, 3);
        for (size_t x = 0; x < to; x++) {
            blend(band, BAND_BYTES, windows[x], column);
            for (size_t y = 0; y < rows; y++)
                memcpy(out + (y * to + x) * 3, column + y * 3, 3);
        }
    }
    free(band);
    return true;
}

/* Changes one side at most. */
static bool resize_side(const bitmap *source, int32_t width, int32_t height, resampling filter,
                        resizer like, bitmap *result) {
    bool across = width != source->width;
    window *windows = across ? plan_windows_as(source->width, width, filter, like)
                             : plan_windows_as(source->height, height, filter, like);
    *result = (bitmap){width, height, mem_resize(NULL, height, (size_t)width * 3)};
    bool ok = windows && result->pixels &&
              (across ? resize_across : resize_down)(source, windows, result);
    free(windows);
    if (!ok) {
        free(result->pixels);
        *result = (bitmap){0};
    }
    return ok;
}

static bool resize(const bitmap *source, int32_t width, int32_t height, resampling filter,
                   resizer like, bitmap *result) {
    if (width == source->width && height == source->height) {
        *result = (bitmap){width, height, mem_copy(source->pixels, height, (size_t)width * 3)};
        return result->pixels;
    }
    if (width == source->width || height == source->height)
        return resize_side(source, width, height, filter, like, result);
    /* The order of the passes shows in the rounding, so it is Pillow 13's. */
    bool is_tall =
        like == RESIZER_PILLOW && source->height - height > MAX(2 * (source->width - width), 0);
    bitmap between;
    *result = (bitmap){0};
    bool ok = resize_side(source, is_tall ? source->width : width,
                          is_tall ? height : source->height, filter, like, &between) &&
              resize_side(&between, width, height, filter, like, result);
    free(between.pixels);
    return ok;
}

bool bitmap_resize(const bitmap *source, int32_t width, int32_t height, resampling filter,
                   bitmap *result) {
    return resize(source, width, height, filter, RESIZER_PILLOW, result);
}

bool bitmap_resize_like_torch(const bitmap *source, int32_t width, int32_t height,
                              resampling filter, bitmap *result) {
    return resize(source, width, height, filter, RESIZER_TORCH, result);
}
