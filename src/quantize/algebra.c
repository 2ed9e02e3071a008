#include "quantize/algebra.h"

#include "base/memory.h"

#include <math.h>
#include <stdalign.h>

/* A block's rows are a multiple of every kernel table's tile. */
enum { BLOCK_ROWS = 240, BLOCK_WIDTH = 256, BLOCK_DEPTH = 256 };
enum {
    ROOM_FLOATS = BLOCK_WIDTH * BLOCK_DEPTH, /* for one side of a block */
    SLAB_BLOCKS = 16,                        /* down and across, that are laid out at once */
    RUN = 8,                                 /* items that lie together in either layout */
    FACTOR_WIDTH = 128,
    SOLVE_ROWS = 32
};

static size_t rooms_bytes(const algebra *self) {
    return 2 * (size_t)MAX(thread_pool_size(self->workers), SLAB_BLOCKS) * ROOM_FLOATS *
           sizeof(float);
}

bool algebra_open(algebra *self, int32_t threads, ingle_error *error) {
    *self = (algebra){thread_pool_new(threads, error), cpu_kernels_available(0)};
    return self->workers &&
           ((self->rooms = mem_reserve(rooms_bytes(self), true)) || error_memory(error));
}

void algebra_close(algebra *self) {
    if (self->rooms)
        mem_release(self->rooms, rooms_bytes(self));
    thread_pool_free(self->workers);
    *self = (algebra){0};
}

float algebra_dot(const float *left, const float *right, size_t count) {
    enum { LANES = 8 };
    float sums[LANES] = {0}, total = 0;
    for (; count >= LANES; count -= LANES, left += LANES, right += LANES)
        for (int i = 0; i < LANES; i++)
            sums[i] += left[i] * right[i];
    for (size_t i = 0; i < LANES; i++)
        total += sums[i] + (i < count ? left[i] * right[i] : 0);
    return total;
}

/* ---- Matmuls --------------------------------------------------------------------------------- */

static inline void copy_run(const float *restrict source, size_t step, size_t count, float factor,
                            float *restrict target) {
    for (size_t i = 0; i < count; i++)
        target[i] = source[i * step] * factor;
}

/* Copies item (i, j) to target[places_down[i] + places_across[j]], reading along memory. */
static void scatter(operand from, size_t rows, size_t columns, const size_t *places_down,
                    const size_t *places_across, float factor, float *target) {
    size_t whole = columns / RUN * RUN;
    for (size_t i = 0; from.across == 1 && i < rows; i++)
        for (size_t j = 0; j < whole; j += RUN) {
            __builtin_prefetch(from.data + MIN(i + 4, rows - 1) * from.down + j);
            copy_run(from.data + i * from.down + j, 1, RUN, factor,
                     target + places_down[i] + places_across[j]);
        }
    for (size_t j = from.across == 1 ? whole : 0; j < columns; j += RUN)
        for (size_t i = 0; i < rows; i++)
            copy_run(from.data + i * from.down + j * from.across, from.across,
                     MIN(columns - j, RUN), factor, target + places_down[i] + places_across[j]);
}

/* Lays a block's left side out as tiles of inputs. */
static void pack_left(const cpu_kernels *kernels, gemm block, float *tiles) {
    size_t tokens = (size_t)kernels->max_tile_tokens, depth = ROUND_UP(block.depth, BLOCK_COLUMNS);
    size_t down[BLOCK_ROWS] = {0}, across[BLOCK_DEPTH] = {0};
    if (block.rows % tokens || depth > block.depth)
        memset(tiles, 0, ROUND_UP(block.rows, tokens) * depth * sizeof *tiles);
    for (size_t i = 0; i < block.rows; i++)
        down[i] = i / tokens * tokens * depth + i % tokens * BLOCK_COLUMNS;
    for (size_t k = 0; k < block.depth; k++)
        across[k] = k / BLOCK_COLUMNS * BLOCK_COLUMNS * tokens + k % BLOCK_COLUMNS;
    scatter(block.left, block.rows, block.depth, down, across, block.factor, tiles);
}

/* And its right side as panels of weights. */
static void pack_right(const cpu_kernels *kernels, gemm block, float *panels) {
    size_t lanes = (size_t)kernels->panel_rows, depth = ROUND_UP(block.depth, BLOCK_COLUMNS);
    size_t down[BLOCK_DEPTH] = {0}, across[BLOCK_WIDTH] = {0};
    if (block.columns % lanes || depth > block.depth)
        memset(panels, 0, ROUND_UP(block.columns, lanes) * depth * sizeof *panels);
    for (size_t k = 0; k < block.depth; k++)
        down[k] = k * lanes;
    for (size_t j = 0; j < block.columns; j++)
        across[j] = j / lanes * lanes * depth + j % lanes;
    scatter(block.right, block.depth, block.columns, down, across, 1, panels);
}

/* Leaves out what lies wholly to the right of item (i, i + reach). */
static void add_block(const cpu_kernels *kernels, gemm block, const float *tiles,
                      const float *panels, ptrdiff_t reach) {
    size_t tokens = (size_t)kernels->max_tile_tokens, lanes = (size_t)kernels->panel_rows;
    size_t depth = ROUND_UP(block.depth, BLOCK_COLUMNS);
    alignas(64) float results[MAX_TILE_TOKENS * MAX_PANEL_ROWS];
    for (size_t i = 0; i < block.rows; i += tokens)
        for (size_t j = 0; j < block.columns && (ptrdiff_t)j < reach + (ptrdiff_t)(i + tokens);
             j += lanes) {
            cpu_target target = {block.sums + i * block.stride + j, block.stride,
                                 (int32_t)MIN(tokens, block.rows - i),
                                 (int32_t)MIN(lanes, block.columns - j), true};
            for (int32_t row = 0; row < target.tokens; row++)
                __builtin_prefetch(target.output + (size_t)row * block.stride + target.rows - 1, 1);
            const uint8_t *panel = (const uint8_t *)(panels + j * depth);
            kernels->multiply(&(cpu_matmul){.panel = panel,
                                            .input = (const uint8_t *)(tiles + i * depth),
                                            .format = {FLOAT_F32},
                                            .columns = (int32_t)depth,
                                            .tokens = (int32_t)tokens,
                                            .ahead = panel + STREAM_AHEAD_BYTES,
                                            .ahead_step = 64},
                              results);
            kernels->deliver(results, &target);
        }
}

static gemm block_at(const gemm *whole, size_t row, size_t column, size_t k) {
    gemm block = *whole;
    block.sums += row * whole->stride + column;
    block.left.data += row * whole->left.down + k * whole->left.across;
    block.right.data += k * whole->right.down + column * whole->right.across;
    block.rows = MIN(whole->rows - row, BLOCK_ROWS);
    block.columns = MIN(whole->columns - column, BLOCK_WIDTH);
    block.depth = MIN(whole->depth - k, BLOCK_DEPTH);
    return block;
}

static float *left_room(const algebra *self, size_t index) {
    return self->rooms + 2 * index * ROOM_FLOATS;
}

static float *right_room(const algebra *self, size_t index) {
    return left_room(self, index) + ROOM_FLOATS;
}

void algebra_add_alone(const algebra *self, gemm job, int32_t thread) {
    float *tiles = left_room(self, (size_t)thread), *panels = right_room(self, (size_t)thread);
    for (size_t k = 0; k < job.depth; k += BLOCK_DEPTH)
        for (size_t row = 0; row < job.rows; row += BLOCK_ROWS) {
            pack_left(self->kernels, block_at(&job, row, 0, k), tiles);
            for (size_t column = 0; column < job.columns; column += BLOCK_WIDTH) {
                gemm block = block_at(&job, row, column, k);
                pack_right(self->kernels, block, panels);
                add_block(self->kernels, block, tiles, panels, BLOCK_WIDTH);
            }
        }
}

/* Some blocks at one depth. Each side is laid out once, for all the blocks that share it. */
typedef struct slab {
    const algebra *self;
    const gemm *whole;
    size_t row, column, k;
    size_t down, across; /* in blocks */
} slab;

static gemm slab_block(const slab *part, size_t i, size_t j) {
    return block_at(part->whole, part->row + i * BLOCK_ROWS, part->column + j * BLOCK_WIDTH,
                    part->k);
}

static void pack_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const slab *part = context;
    size_t i = (size_t)task, j = i - part->down;
    if (i < part->down)
        pack_left(part->self->kernels, slab_block(part, i, 0), left_room(part->self, i));
    else
        pack_right(part->self->kernels, slab_block(part, 0, j), right_room(part->self, j));
}

static void add_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const slab *part = context;
    size_t i = (size_t)task % part->down, j = (size_t)task / part->down;
    ptrdiff_t diagonal =
        (ptrdiff_t)(part->row + i * BLOCK_ROWS) - (ptrdiff_t)(part->column + j * BLOCK_WIDTH);
    add_block(part->self->kernels, slab_block(part, i, j), left_room(part->self, i),
              right_room(part->self, j), part->whole->lower ? diagonal : BLOCK_WIDTH);
}

void algebra_add(const algebra *self, gemm job) {
    const size_t height = (size_t)SLAB_BLOCKS * BLOCK_ROWS,
                 width = (size_t)SLAB_BLOCKS * BLOCK_WIDTH;
    slab part = {self, &job};
    for (part.row = 0; part.row < job.rows; part.row += height)
        for (part.column = 0; part.column < job.columns; part.column += width) {
            part.down = DIV_UP(MIN(job.rows - part.row, height), BLOCK_ROWS);
            part.across = DIV_UP(MIN(job.columns - part.column, width), BLOCK_WIDTH);
            for (part.k = 0; part.k < job.depth && report_again(self->progress, NULL);
                 part.k += BLOCK_DEPTH) {
                thread_pool_for(self->workers, (int32_t)(part.down + part.across), pack_task,
                                &part);
                thread_pool_for(self->workers, (int32_t)(part.down * part.across), add_task, &part);
            }
        }
}

/* ---- Factors --------------------------------------------------------------------------------- */

/* Some columns of the matrix, from the diagonal down. */
typedef struct strip {
    float *corner;
    size_t stride, rows, width;
} strip;

static void solve_row(const strip *part, float *row, size_t count) {
    const float *pivot_row = part->corner;
    for (size_t j = 0; j < count; j++, pivot_row += part->stride)
        row[j] = (row[j] - algebra_dot(row, pivot_row, j)) / pivot_row[j];
}

static void solve_task(void *context, int32_t task, __attribute__((unused)) int32_t thread) {
    const strip *part = context;
    size_t first = part->width + (size_t)task * SOLVE_ROWS;
    for (size_t i = first; i < MIN(first + SOLVE_ROWS, part->rows); i++)
        solve_row(part, part->corner + i * part->stride, part->width);
}

void algebra_factor(const algebra *self, float *matrix, size_t rows, size_t size) {
    for (size_t first = 0; first < size && report_again(self->progress, NULL);
         first += FACTOR_WIDTH) {
        float *done = matrix + first * size, floors[FACTOR_WIDTH];
        strip part = {done + first, size, rows - first, MIN(size - first, FACTOR_WIDTH)};
        for (size_t i = 0; i < part.width; i++)
            floors[i] = 1e-4f * part.corner[i * size + i]; /* rounding must not make a pivot 0 */
        algebra_add(self, (gemm){part.corner, size, by_rows(done, size), transposed(done, size),
                                 part.rows, part.width, first, -1});
        for (size_t i = 0; i < part.width; i++) {
            float *row = part.corner + i * size;
            solve_row(&part, row, i);
            row[i] = sqrtf(fmaxf(row[i] - algebra_dot(row, row, i), floors[i]));
        }
        thread_pool_for(self->workers, (int32_t)DIV_UP(part.rows - part.width, SOLVE_ROWS),
                        solve_task, &part);
    }
}
