/* Matmuls of a few tokens: how their weights are shared out over the card. */
#include "backend/cuda/stream.h"

#include "base/memory.h"

enum {
    FACTORS_BYTES = TILE_ROWS * 2 * sizeof(float),
    MOST_WARPS = STREAM_MAX_THREADS / 32,
    KEPT_COLUMNS = STREAM_KEPT_FOURS * 4 * STREAM_MAX_THREADS,
    LEAST_WIDE_WARPS = 10, /* fewer do not keep memory busy */
    RUN_WARPS = 8,
    RUN_WARP_TILES = 24,
    MOST_WARP_ROWS = 8, /* of tiles */
};

static bool is_wide(const cuda_stream *job) {
    return job->matmul.tokens > STREAM_TOKENS;
}

static bool is_usual(const cuda_matrix *matrix) {
    const cuda_section *first = matrix->sections;
    return matrix->section_count == 1 && first->format_number == TILES_AFFINE4 &&
           first->headers == 1;
}

static bool takes_integers(const cuda_stream *job) {
    const cuda_matmul *matmul = &job->matmul;
    return is_usual(&matmul->matrix) && matmul->tokens == 1 &&
           matmul->input.width % (INTEGER_TILES * TILE_COLUMNS) == 0;
}

static int32_t tile_rows(const cuda_section *section) {
    return DIV_UP(section->rows, TILE_ROWS);
}

/* Each spare block joins the section whose blocks have the most to read. */
static void add_workers(const cuda_matrix *matrix, int32_t spare, int32_t *workers) {
    for (; spare > 0 && matrix->section_count > 1; spare--) {
        int32_t busiest = 0, most = 0;
        for (int32_t i = 0; i < matrix->section_count; i++) {
            const cuda_section *section = &matrix->sections[i];
            int32_t bytes = DIV_UP(tile_rows(section), workers[i]) * section->tile_bytes;
            if (bytes > most)
                busiest = i, most = bytes;
        }
        workers[busiest]++;
    }
    workers[0] += spare;
}

/* Returns the grid's blocks. */
static int32_t count_workers(const card *gpu, cuda_stream *job, int32_t warps, int32_t *workers) {
    const cuda_matrix *matrix = &job->matmul.matrix;
    int32_t least = 0, most_rows = warps * MOST_WARP_ROWS;
    if (job->matmul.runs) /* blocks come in many waves */
        most_rows = warps * MIN(DIV_UP(RUN_WARP_TILES, matrix->depth), 2);
    for (int32_t i = 0; i < matrix->section_count; i++)
        least += workers[i] = DIV_UP(tile_rows(&matrix->sections[i]), most_rows);
    int32_t blocks = ROUND_UP(least * job->shares, job->matmul.runs ? 1 : gpu->multiprocessors);
    job->workers = blocks / MAX(job->shares, 1);
    add_workers(matrix, job->workers - least, workers);
    return blocks;
}

/* A window that is less than the depth needs one section, and a warp for each row of a block. */
static card_grid share_out(const card *gpu, cuda_stream *job, int32_t warps, int32_t window) {
    const cuda_matrix *matrix = &job->matmul.matrix;
    job->window = job->span = window;
    if (!job->matmul.runs)
        job->shares = job->picks ? job->tokens * job->picks : DIV_UP(matrix->depth, window);
    int32_t workers[MAX_SECTIONS] = {0}, blocks = count_workers(gpu, job, warps, workers);
    struct {
        int32_t ring, book, units, rows;
    } most = {0};
    for (int32_t i = matrix->section_count; i < MAX_SECTIONS; i++)
        job->sections[i].first_block = blocks;
    for (int32_t i = 0, first = 0; i < matrix->section_count; first += workers[i++]) {
        const cuda_section *section = &matrix->sections[i];
        int32_t tiles = stream_batch_tiles(section->format), all = tile_rows(section);
        int32_t batches = stream_ring_batches(section->format);
        if (job->has_integers)
            tiles = INTEGER_TILES, batches = INTEGER_BATCHES;
        int32_t rows = DIV_UP(all, workers[i]);
        int32_t each = ROUND_UP(DIV_UP(rows * window, warps), tiles);
        if (window < matrix->depth) {
            each = ROUND_UP(DIV_UP(window, warps / rows), tiles);
            job->span = ROUND_UP(window, each);
        }
        job->sections[i] =
            (cuda_streaming){.first_block = first,
                             .rows = all / workers[i],
                             .longer = all % workers[i],
                             .each = each,
                             .ring_bytes = MIN(batches * tiles, each) * section->tile_bytes,
                             .member_rows = row_blocks(section->rows) * BLOCK_TILES,
                             .per_each = 1 / (float)each};
        most.ring = MAX(most.ring, job->sections[i].ring_bytes);
        most.book = MAX(most.book, section->book_bytes);
        most.units = MAX(most.units, rows * matrix->depth / SUPER_TILES * section->unit_bytes);
        most.rows = MAX(most.rows, rows);
    }
    job->per_width = 1 / (float)job->matmul.input.width;
    job->per_span = 1 / (float)job->span;
    job->per_workers = 1 / (float)job->workers;
    job->per_picks = 1 / (float)MAX(job->picks, 1);
    /* Routing borrows the rings' room. */
    job->inputs_at = ROUND_UP(MAX(warps * most.ring, 8 * job->router.count), PACKED_ROW_BYTES);
    job->book_at = job->inputs_at + window * job->matmul.tokens *
                                        (job->has_integers ? INTEGER_TILE_BYTES : PACKED_ROW_BYTES);
    job->units_at = job->book_at + most.book;
    job->factors_at = job->units_at + most.units;
    job->partials_at = job->factors_at + most.rows * FACTORS_BYTES;
    int32_t partial_bytes = TILE_ROWS * (is_wide(job) ? STREAM_WIDE_TOKENS : STREAM_TOKENS) * 4;
    return (card_grid){blocks, warps * 32, job->partials_at + (most.rows + warps) * partial_bytes};
}

bool cuda_stream_grid(const card *gpu, cuda_stream *job, card_grid *grid) {
    if ((job->has_integers = takes_integers(job))) {
        *grid = share_out(gpu, job, MOST_WARPS, job->matmul.matrix.depth);
        if (grid->shared_bytes <= card_shared_bytes(gpu, gpu->overlapping ? 2 : 1))
            return true;
        job->has_integers = false;
    }
    for (int32_t warps = MOST_WARPS; warps >= 4; warps /= 2) {
        *grid = share_out(gpu, job, warps, job->matmul.matrix.depth);
        if (grid->shared_bytes <= card_shared_bytes(gpu, 1))
            return true;
    }
    return false;
}

static void *find_named(const card *gpu, const char *name, const cuda_matrix *matrix) {
    if (is_usual(matrix))
        return card_find(gpu, "%s_usual", name);
    return cuda_find_kernel(gpu, name, matrix);
}

/* NULL if there are more than two tokens, and the formats are rare ones. */
static void *find_stream(const card *gpu, const cuda_stream *job) {
    const cuda_matrix *matrix = &job->matmul.matrix;
    if (job->has_integers)
        return card_find(gpu, "stream%s_integers", job->picks ? "_moe" : "");
    if (is_wide(job))
        return find_named(gpu, "stream_wide", matrix);
    void *kernel = job->picks ? NULL : find_named(gpu, "stream", matrix);
    return kernel ? kernel : find_named(gpu, "stream_moe", matrix);
}

/* A kernel that follows one that is spread out finds one place free on each multiprocessor. So it
 * need not be spread out itself, and can start early. */
void cuda_stream_launch(card *gpu, card_grid grid, const cuda_stream *job) {
    if (!gpu->even && !job->matmul.runs)
        grid.shared_bytes = cuda_spread_out(gpu, grid.shared_bytes);
    card_launch(gpu, find_stream(gpu, job), grid, job);
    gpu->even = grid.shared_bytes > card_shared_bytes(gpu, 2);
}

bool cuda_stream_runs_grid(const card *gpu, cuda_stream *job, int32_t runs, card_grid *grid) {
    job->shares = runs;
    job->matmul.tokens = STREAM_WIDE_TOKENS;
    *grid = share_out(gpu, job, RUN_WARPS, job->matmul.matrix.depth);
    return find_stream(gpu, job) && grid->shared_bytes <= card_shared_bytes(gpu, 2);
}

/* The next kernel can start early only if this one leaves it half of the shared memory. */
static bool find_wide_grid(const card *gpu, cuda_stream *job, card_grid *grid) {
    const cuda_matrix *matrix = &job->matmul.matrix;
    int32_t half = card_shared_bytes(gpu, 2), depth = matrix->depth;
    bool may_split = job->matmul.input.packed && matrix->section_count == 1;
    for (int32_t warps = MOST_WARPS; warps >= LEAST_WIDE_WARPS; warps -= 2)
        if ((*grid = share_out(gpu, job, warps, depth)).shared_bytes <= half)
            return true;
    for (int32_t splits = 2; may_split; splits *= 2) {
        int32_t window = ROUND_UP(DIV_UP(depth, splits), SUPER_TILES);
        if (tile_rows(matrix->sections) > gpu->multiprocessors / splits * MOST_WARPS)
            break;
        if ((*grid = share_out(gpu, job, MOST_WARPS, window)).shared_bytes <= half)
            return true;
    }
    *grid = share_out(gpu, job, MOST_WARPS, depth);
    return grid->shared_bytes <= card_shared_bytes(gpu, 1);
}

bool cuda_stream_matmul(cuda *device, const cuda_matmul *job) {
    card *gpu = &device->card;
    card_grid grid;
    cuda_stream streamed = {.matmul = *job};
    if (job->tokens > STREAM_WIDE_TOKENS || !find_stream(gpu, &streamed))
        return false;
    bool packs = !job->input.packed && is_wide(&streamed) &&
                 (job->tokens > STREAM_FLOAT_TOKENS || job->input.width > KEPT_COLUMNS);
    if (packs)
        streamed.matmul.input = (cuda_rows){device->packed, 8, job->input.width, true};
    if (!(is_wide(&streamed) ? find_wide_grid : cuda_stream_grid)(gpu, &streamed, &grid))
        return false;
    if (packs) {
        cuda_row_job pack = {
            .input = job->input, .output = streamed.matmul.input, .norm = job->norm};
        card_launch(gpu, card_find(gpu, "pack"), (card_grid){job->tokens, ROW_THREADS}, &pack);
    }
    cuda_stream_launch(gpu, grid, &streamed);
    return true;
}
