#include "checkpoint/planes.h"

#include "base/memory.h"
#include "base/ranges.h"
#include "checkpoint/tiles.h"

#include <string.h>

enum { WORD = 4, NIBBLES = 8, TILE_WORDS = TILE_ROWS / NIBBLES };

static size_t stream_bytes(const plane *self, int32_t count) {
    size_t unit = (size_t)self->unit;
    return (size_t)DIV_UP((uint64_t)count * (uint64_t)self->bits, 8 * unit) * unit;
}

int32_t plane_line_bits(const plane *self) {
    return self->layout == PLANE_ACROSS || self->layout == PLANE_DOWN ? 8 : self->bits;
}

size_t plane_line_bytes(const plane *self) {
    if (!self->data)
        return 0;
    return plane_line_bits(self) == self->bits ? stream_bytes(self, self->items)
                                               : (size_t)self->items;
}

typedef struct reading {
    const plane *from;
    uint64_t start; /* of the matrix */
    size_t first, count;
    uint8_t *lines;
    size_t stride;
} reading;

static inline void copy_range(const reading *job, uint64_t offset, size_t size, void *target) {
    const uint8_t *found = ranges_read(job->from->data, job->start + offset, size, target);
    if (!RANGES_ARE_COPIED)
        memcpy(target, found, size);
}

static void read_rows(const reading *job) {
    size_t bytes = plane_line_bytes(job->from);
    for (size_t row = 0; row < job->count; row++)
        copy_range(job, (uint64_t)((job->first + row) / (size_t)job->from->height) * bytes, bytes,
                   job->lines + row * job->stride);
}

typedef struct square {
    uint8_t lines[TILE_ROWS][TILE_ROWS * WORD];
} square;

static inline void copy_units(const square *block, size_t at, size_t count, size_t unit,
                              uint8_t *target) {
    for (size_t i = 0; i < count; i++)
        memcpy(target + i * unit, block->lines[i] + at * unit, unit);
}

static void read_columns(const reading *job) {
    const plane *from = job->from;
    size_t unit = (size_t)from->unit, height = (size_t)from->height;
    size_t units = plane_line_bytes(from) / unit, top = job->first / height;
    size_t bytes = ((job->first + job->count - 1) / height + 1 - top) * unit;
    square block;
    for (size_t done = 0; done < units; done += TILE_ROWS) {
        size_t count = MIN(TILE_ROWS, units - done);
        for (size_t i = 0; i < count; i++)
            copy_range(job, ((uint64_t)(done + i) * (uint64_t)from->rows + top) * unit, bytes,
                       block.lines[i]);
        for (size_t row = 0; row < job->count; row++) {
            uint8_t *target = job->lines + row * job->stride + done * unit;
            size_t at = (job->first + row) / height - top;
            if (unit == WORD) /* a constant size makes each copy one instruction */
                copy_units(&block, at, count, WORD, target);
            else if (unit == 2)
                copy_units(&block, at, count, 2, target);
            else
                copy_units(&block, at, count, 1, target);
        }
    }
}

static void read_across(const reading *job) {
    size_t bits = (size_t)job->from->bits, pitch = stream_bytes(job->from, job->from->rows);
    size_t skipped = job->first % 8;
    uint8_t stream[TILE_ROWS] = {0}, codes[TILE_ROWS];
    for (size_t item = 0; item < (size_t)job->from->items; item++) {
        copy_range(job, (uint64_t)item * pitch + job->first / 8 * bits,
                   DIV_UP((skipped + job->count) * bits, 8), stream);
        format_unpack_codes(stream, (int32_t)bits, TILE_ROWS, codes);
        for (size_t row = 0; row < job->count; row++)
            job->lines[row * job->stride + item] = codes[skipped + row];
    }
}

static void read_down(const reading *job) {
    size_t bits = (size_t)job->from->bits, items = (size_t)job->from->items;
    for (size_t row = 0; row < job->count; row++)
        for (size_t done = 0; done < items; done += TILE_ROWS) {
            uint64_t bit = (uint64_t)(job->first + row) * bits, at = bit / 32 * items + done;
            size_t count = MIN(TILE_ROWS, items - done);
            uint32_t low[TILE_ROWS], high[TILE_ROWS] = {0};
            copy_range(job, at * WORD, count * WORD, low);
            if (bit % 32 + bits > 32)
                copy_range(job, (at + items) * WORD, count * WORD, high);
            for (size_t i = 0; i < count; i++)
                job->lines[row * job->stride + done + i] =
                    (uint8_t)(((uint64_t)high[i] << 32 | low[i]) >> bit % 32 & ((1u << bits) - 1));
        }
}

/* One of the three steps that transpose squares of 8 by 8 nibbles. */
static inline void swap_corners(uint32_t words[NIBBLES][TILE_WORDS], int size, uint32_t mask) {
    for (int pair = 0; pair < NIBBLES / 2; pair++) {
        int upper = pair / size * 2 * size + pair % size;
        for (int i = 0; i < TILE_WORDS; i++) {
            uint32_t change = (words[upper][i] >> 4 * size ^ words[upper + size][i]) & mask;
            words[upper][i] ^= change << 4 * size;
            words[upper + size][i] ^= change;
        }
    }
}

static void read_awq(const reading *job) {
    size_t items = (size_t)job->from->items, pitch = (size_t)job->from->rows / 2;
    for (size_t done = 0; done < items; done += NIBBLES) {
        uint32_t words[NIBBLES][TILE_WORDS] = {0};
        for (size_t i = 0; i < MIN(NIBBLES, items - done); i++) {
            uint64_t at = (uint64_t)(done + i) * pitch + job->first / 2;
            if (job->count == TILE_ROWS) /* as above */
                copy_range(job, at, TILE_ROWS / 2, words[i]);
            else
                copy_range(job, at, job->count / 2, words[i]);
        }
        swap_corners(words, 4, 0x0000FFFF);
        swap_corners(words, 2, 0x00FF00FF);
        swap_corners(words, 1, 0x0F0F0F0F);
        for (size_t word = 0; word < job->count / NIBBLES; word++)
            for (size_t i = 0; i < NIBBLES; i++)
                memcpy(job->lines + (word * NIBBLES + i % 4 * 2 + i / 4) * job->stride + done / 2,
                       &words[i][word], WORD);
    }
}

void plane_read(const plane *self, int32_t matrix, int32_t first, int32_t count, uint8_t *lines,
                size_t stride) {
    static void (*const readers[])(const reading *) = {[PLANE_ROWS] = read_rows,
                                                       [PLANE_COLUMNS] = read_columns,
                                                       [PLANE_ACROSS] = read_across,
                                                       [PLANE_DOWN] = read_down,
                                                       [PLANE_AWQ] = read_awq};
    if (self->data)
        readers[self->layout](&(reading){self, (uint64_t)matrix * self->matrix_bytes, (size_t)first,
                                         (size_t)count, lines, stride});
}

void plane_forget(const plane *self, int32_t each, int32_t first, int32_t count) {
    /* Unless a row lies by itself, it draws on all of its matrix, which is kept until its last. */
    bool is_by_rows = self->layout == PLANE_ROWS && self->rows == each;
    uint64_t bytes = is_by_rows ? plane_line_bytes(self) : self->matrix_bytes;
    uint64_t start = (uint64_t)(is_by_rows ? first : first / each);
    uint64_t stop = (uint64_t)(is_by_rows ? first + count : (first + count) / each);
    if (self->matrix_bytes)
        ranges_forget(self->data, start * bytes, (stop - start) * bytes);
}
