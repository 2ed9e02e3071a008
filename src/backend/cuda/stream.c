/* Matmuls of a few tokens: how their weights are shared out over the card. */
#include "backend/cuda/stream.h"

#include "base/memory.h"

enum {
    FACTORS_BYTES = TILE_ROWS * 2 * sizeof(float),
    PARTIAL_BYTES = TILE_ROWS * STREAM_TOKENS * sizeof(float),
};

/* The most rows of tiles that any of a section's blocks has. */
static int32_t rows_each(const cuda_section *section, int32_t workers) {
    return DIV_UP(DIV_UP(section->rows, TILE_ROWS), workers);
}

/* Each spare block joins the section whose blocks have the most to read. */
static void add_workers(const cuda_matrix *matrix, int32_t spare, int32_t *workers) {
    for (; spare > 0 && matrix->section_count > 1; spare--) {
        int32_t busiest = 0, most = 0;
        for (int32_t i = 0; i < matrix->section_count; i++) {
            const cuda_section *section = &matrix->sections[i];
            int32_t bytes = rows_each(section, workers[i]) * section->tile_bytes;
            if (bytes > most)
                busiest = i, most = bytes;
        }
        workers[busiest]++;
    }
    workers[0] += spare;
}

static card_grid share_out(const card *gpu, cuda_stream *job, int32_t warps) {
    const cuda_matrix *matrix = &job->matmul.matrix;
    int32_t pairs = MAX(job->tokens * job->picks, 1), workers[MAX_SECTIONS] = {0}, least = 0;
    for (int32_t i = 0; i < matrix->section_count; i++) /* each pair of rows needs a thread */
        least += workers[i] = DIV_UP(matrix->sections[i].rows, 2 * warps * 32);
    int32_t blocks = ROUND_UP(least * pairs, gpu->multiprocessors);
    add_workers(matrix, blocks / pairs - least, workers);
    struct {
        int32_t ring, book, units, rows;
    } most = {0};
    for (int32_t i = matrix->section_count; i < MAX_SECTIONS; i++)
        job->sections[i].first_block = blocks;
    for (int32_t i = 0, first = 0; i < matrix->section_count; first += workers[i++]) {
        const cuda_section *section = &matrix->sections[i];
        int32_t tiles = stream_batch_tiles(section->format), rows = rows_each(section, workers[i]);
        int32_t batch = tiles * section->tile_bytes,
                ring = batch * stream_ring_batches(section->format);
        job->sections[i] = (cuda_streaming){first, batch, ring, section->unit_bytes ? tiles : 1};
        most.ring = MAX(most.ring, ring);
        most.book = MAX(most.book, section->book_bytes);
        most.units = MAX(most.units, rows * matrix->depth / SUPER_TILES * section->unit_bytes);
        most.rows = MAX(most.rows, rows);
    }
    job->inputs_at = ROUND_UP(warps * most.ring, PACKED_ROW_BYTES);
    job->book_at = job->inputs_at + matrix->depth * job->matmul.tokens * PACKED_ROW_BYTES;
    job->units_at = job->book_at + most.book;
    job->factors_at = job->units_at + most.units;
    job->partials_at = job->factors_at + most.rows * FACTORS_BYTES;
    return (card_grid){blocks, warps * 32, job->partials_at + (most.rows + warps) * PARTIAL_BYTES};
}

bool cuda_stream_grid(const card *gpu, cuda_stream *job, card_grid *grid) {
    for (int32_t warps = STREAM_MAX_THREADS / 32; warps >= 4; warps /= 2) {
        *grid = share_out(gpu, job, warps);
        if (grid->shared_bytes <= card_shared_bytes(gpu, 1))
            return true;
    }
    return false;
}

/* A kernel that follows one that is spread out finds one place free on each multiprocessor. So it
 * need not be spread out itself, and can start early. */
void cuda_stream_launch(card *gpu, card_grid grid, const cuda_stream *job) {
    bool spreads = !gpu->even;
    if (spreads)
        grid.shared_bytes = cuda_spread_out(gpu, grid.shared_bytes);
    void *kernel = job->picks ? NULL : cuda_find_kernel(gpu, "stream", &job->matmul.matrix);
    card_launch(gpu, kernel ? kernel : cuda_find_kernel(gpu, "stream_moe", &job->matmul.matrix),
                grid, job);
    gpu->even = spreads;
}

bool cuda_stream_matmul(cuda *device, const stage *matmul, const cuda_matmul *job) {
    (void)matmul;
    card_grid grid;
    cuda_stream streamed = {.matmul = *job};
    if (job->tokens > STREAM_TOKENS || !cuda_stream_grid(&device->card, &streamed, &grid))
        return false;
    cuda_stream_launch(&device->card, grid, &streamed);
    return true;
}
