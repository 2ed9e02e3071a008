/* Decoding, inventing and rounding a row. For format.c and weight.c alone. */
#pragma once

#include "checkpoint/format.h"

/* Inner loops run over a fixed count of items in a local array, which compilers vectorize at -O2.
 * Words are little-endian, as in the files. */
enum { BLOCK = 32, MAX_GROUP = 128, WORD_BYTES = sizeof(uint64_t) };

format_decode_fn decode_floats, decode_affine, decode_codes, decode_book;
/* "Small" are the formats whose codes and scales are both floats of 4 or 8 bits. */
format_invent_fn invent_floats, invent_affine, invent_small, invent_scaled, invent_stepped,
    invent_book;

/* Quantizes floats of the type format.type to one of MLX's formats, as MLX does. */
void rows_round(weight_format format, size_t columns, weight_row floats, row_draft draft);
