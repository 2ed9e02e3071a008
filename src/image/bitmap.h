/* Decoded pixels. */
#pragma once

#include "ingle.h"

#if defined(__wasm__)
enum { BITMAPS_ARE_DECODED = 0 };
#else
enum { BITMAPS_ARE_DECODED = 1 };
#endif

typedef struct bitmap {
    int32_t width, height;
    uint8_t *pixels; /* [height][width][red, green, blue] (free) */
} bitmap;

/* Numbered as Pillow has them, and so as a preprocessor's "resample" does. */
typedef enum resampling {
    RESAMPLE_NEAREST,
    RESAMPLE_LANCZOS,
    RESAMPLE_BILINEAR,
    RESAMPLE_BICUBIC,
    RESAMPLE_BOX,
    RESAMPLE_HAMMING,
} resampling;

/* A new bitmap, with the levels that Pillow would give. Fails only if memory runs out. */
bool bitmap_resize(const bitmap *source, int32_t width, int32_t height, resampling filter,
                   bitmap *result);
/* With those that PyTorch would give, on bytes and with antialiasing. */
bool bitmap_resize_like_torch(const bitmap *source, int32_t width, int32_t height,
                              resampling filter, bitmap *result);
