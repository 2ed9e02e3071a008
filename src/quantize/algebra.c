#include "quantize/algebra.h"

#include "base/memory.h"
#include "base/system.h"

#include <math.h>
#include <stdalign.h>

/* A block's rows are a multiple of every kernel table's tile. */
enum { BLOCK_ROWS = 240, BLOCK_WIDTH = 256, BLOCK_DEPTH = 256 };
enum {
    ROOM_FLOATS = (BLOCK_ROWS + BLOCK_WIDTH) * BLOCK_DEPTH,
    FACTOR_WIDTH = 128,
    SOLVE_ROWS = 32
};

static size_t rooms_bytes(const algebra *self) {
    return (size_t)team_size(self->workers) * ROOM_FLOATS * sizeof(float);
}

bool algebra_open(algebra *self, int32_t threads, ingle_error *error) {
    *self = (algebra){team_new(threads ? threads : system_core_count(), error),
                      cpu_kernels_available(0)};
    return self->workers &&
           ((self->rooms = mem_reserve(rooms_bytes(self), true)) || error_memory(error));
}

void algebra_close(algebra *self) {
    if (self->rooms)
        mem_release(self->rooms, rooms_bytes(self));
    team_free(self->workers);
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

/* ---- Products -------------------------------------------------------------------------------- */

/* Copies item (i, j) to target[places_down[i] + places_across[j]], reading along memory. */
static void scatter(operand from, size_t rows, size_t columns, const size_t *places_down,
                    const size_t *places_across, float factor, float *target) {
    if (from.across != 1) {
        scatter(by_rows(from.data, from.across), columns, rows, places_across, places_down, factor,
                target);
        return;
    }
    for (size_t i = 0; i < rows; i++) {
        const float *source = from.data + i * from.down;
        float *row = target + places_down[i];
        for (size_t j = 0; j < columns; j++)
            row[places_across[j]] = source[j] * factor;
    }
}

/* Lays a block's left side out as tiles of inputs, and its right side as panels of weights. */
static void pack(const cpu_kernels *kernels, const gemm *block, float *tiles, float *panels) {
    size_t tokens = (size_t)kernels->max_tile_tokens, lanes = (size_t)kernels->panel_rows;
    size_t depth = ROUND_UP(block->depth, BLOCK_COLUMNS);
    size_t outer[BLOCK_WIDTH] = {0}, inner[BLOCK_DEPTH] = {0};
    if (block->rows % tokens || block->columns % lanes || depth > block->depth)
        memset(tiles, 0, ROOM_FLOATS * sizeof(float));
    for (size_t i = 0; i < block->rows; i++)
        outer[i] = i / tokens * tokens * depth + i % tokens * BLOCK_COLUMNS;
    for (size_t k = 0; k < block->depth; k++)
        inner[k] = k / BLOCK_COLUMNS * BLOCK_COLUMNS * tokens + k % BLOCK_COLUMNS;
    scatter(block->left, block->rows, block->depth, outer, inner, block->factor, tiles);
    for (size_t j = 0; j < block->columns; j++)
        outer[j] = j / lanes * lanes * depth + j % lanes;
    for (size_t k = 0; k < block->depth; k++)
        inner[k] = k * lanes;
    scatter(block->right, block->depth, block->columns, inner, outer, 1, panels);
}

static void add_block(const cpu_kernels *kernels, const gemm *block, float *room) {
    size_t tokens = (size_t)kernels->max_tile_tokens, lanes = (size_t)kernels->panel_rows;
    size_t depth = ROUND_UP(block->depth, BLOCK_COLUMNS);
    float *panels = room + (size_t)BLOCK_ROWS * BLOCK_DEPTH;
    pack(kernels, block, room, panels);
    alignas(64) float results[MAX_TILE_TOKENS * MAX_PANEL_ROWS];
    for (size_t j = 0; j < block->columns; j += lanes)
        for (size_t i = 0; i < block->rows; i += tokens) {
            const uint8_t *panel = (const uint8_t *)(panels + j * depth);
            kernels->multiply(&(cpu_product){.panel = panel,
                                             .input = (const uint8_t *)(room + i * depth),
                                             .format = {FLOAT_F32},
                                             .columns = (int32_t)depth,
                                             .tokens = (int32_t)tokens,
                                             .ahead = panel},
                              results);
            kernels->deliver(results,
                             &(cpu_target){block->sums + i * block->stride + j, block->stride,
                                           (int32_t)MIN(tokens, block->rows - i),
                                           (int32_t)MIN(lanes, block->columns - j), true});
        }
}

typedef struct product_job {
    const algebra *self;
    gemm whole;
} product_job;

static void add_task(void *context, int32_t task, int32_t thread) {
    const product_job *job = context;
    const gemm *whole = &job->whole;
    size_t across = DIV_UP(whole->columns, BLOCK_WIDTH);
    size_t row = (size_t)task / across * BLOCK_ROWS, column = (size_t)task % across * BLOCK_WIDTH;
    if (whole->lower && column >= row + BLOCK_ROWS)
        return;
    gemm block = *whole;
    block.sums += row * whole->stride + column;
    block.rows = MIN(whole->rows - row, BLOCK_ROWS);
    block.columns = MIN(whole->columns - column, BLOCK_WIDTH);
    for (size_t k = 0; k < whole->depth; k += BLOCK_DEPTH) {
        block.depth = MIN(whole->depth - k, BLOCK_DEPTH);
        block.left.data = whole->left.data + row * whole->left.down + k * whole->left.across;
        block.right.data = whole->right.data + k * whole->right.down + column * whole->right.across;
        add_block(job->self->kernels, &block, job->self->rooms + (size_t)thread * ROOM_FLOATS);
    }
}

static int32_t block_count(gemm job) {
    return (int32_t)(DIV_UP(job.rows, BLOCK_ROWS) * DIV_UP(job.columns, BLOCK_WIDTH));
}

void algebra_add(const algebra *self, gemm job) {
    team_for(self->workers, block_count(job), add_task, &(product_job){self, job});
}

void algebra_add_alone(const algebra *self, gemm job, int32_t thread) {
    for (int32_t task = 0; task < block_count(job); task++)
        add_task(&(product_job){self, job}, task, thread);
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
    for (size_t first = 0; first < size; first += FACTOR_WIDTH) {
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
        team_for(self->workers, (int32_t)DIV_UP(part.rows - part.width, SOLVE_ROWS), solve_task,
                 &part);
    }
}
