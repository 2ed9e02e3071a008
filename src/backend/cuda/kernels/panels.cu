/* Turns experts from the CPU's panels into the tiles that repack.cu would make. This runs between a
 * step's kernels, so it has to be quick. */
#include "backend/cuda/kernels/panels.cuh"
#include "backend/cuda/kernels/repack.cuh"

/* A block's work: TILE_ROWS rows of one slot's section. */
struct strip {
    const cuda_unpacking &job;
    const uint8_t *record;
    int first_part, first_row; /* in the member */

    DEVICE strip(const cuda_unpacking &all)
        : job(all), record(all.records + blockIdx.y * all.record_bytes) {
        first_part = blockIdx.x >= job.first_strips[2]
                         ? 2
                         : job.first_strips[1] && blockIdx.x >= job.first_strips[1];
        first_row = (blockIdx.x - job.first_strips[first_part]) * TILE_ROWS;
    }

    DEVICE const cuda_repack &repacking() const {
        return job.repackings[first_part];
    }

    DEVICE const cuda_section &section() const {
        return repacking().target.sections[repacking().section];
    }

    /* Gates and values may take alternate rows. */
    DEVICE int source_index(int row) const {
        return (first_row + row) >> (repacking().row_step - 1);
    }

    DEVICE panel_row source(int row) const {
        return {job.parts[first_part + (row & (repacking().row_step - 1))], record,
                source_index(row)};
    }

    DEVICE int target_row(int row) const {
        return job.slots[blockIdx.y] * row_blocks(section().rows) * BLOCK_TILES * TILE_ROWS +
               first_row + row;
    }

    DEVICE row_writer<panel_row> writer(const panel_row &from, int row) const {
        return {job.repackings[&from.part - job.parts], section(), from, target_row(row)};
    }

    DEVICE uint8_t *tiles() const {
        return weight_place(section(), repacking().target.depth, target_row(0), 0).tile;
    }
};

/* A lane's words of one plane, as weight_place::in_plane has them. */
template <int WIDTH, int GAP>
DEVICE void write_plane(const uint32_t *pairs, int below, bool is_iq4, uint8_t *plane) {
    uint32_t words[WIDTH] = {};
    UNROLLED
    for (int pair = 0; pair < 16; pair++) {
        const uint32_t both = pairs[pair] >> below & ((1 << WIDTH) - 1) * BOTH_HALVES;
        words[pair * WIDTH / 16] |= is_iq4 ? __byte_perm(both, 0, 0x4420)
                                                 << (pair / 2 % 2 * 16 + pair % 2 * 4)
                                           : both << pair_shift(pair, WIDTH, GAP);
    }
    if constexpr (WIDTH >= 4) {
        UNROLLED
        for (int word = 0; word < WIDTH; word += 4)
            ((uint4 *)plane)[word * 8 + lane_id()] = {words[word], words[word + 1], words[word + 2],
                                                      words[word + 3]};
    } else {
        UNROLLED
        for (int word = 0; word < WIDTH; word++)
            ((uint32_t *)plane)[lane_id() * WIDTH + word] = words[word];
    }
}

/* A warp takes each tile. */
template <int BITS> DEVICE void write_codes(const strip &work, const float *magnifications) {
    constexpr int LOW = BITS == 1 ? 1 : low_plane(BITS);
    const cuda_section &section = work.section();
    const int g = lane_id() / 4, q = lane_id() % 4;
    const panel_row rows[] = {work.source(2 * g), work.source(2 * g + 1)};
    uint8_t *tiles =
        work.tiles() + (BITS == 1 ? index_bytes(section.format, section.format.bits) : 0);
    for (int tile = warp_id(); tile < work.repacking().target.depth; tile += UNPACK_THREADS / 32) {
        uint32_t pairs[16] = {};
        UNROLLED
        for (int i = 0; i < 4; i++) {
            const int column = tile * TILE_COLUMNS + i / 2 * PANEL_BLOCK;
            if (rows[i % 2].is_real && column < work.repacking().columns)
                rows[i % 2].template read_block<BITS>(section.format, column, q,
                                                      magnifications[2 * g + i % 2],
                                                      pairs + i / 2 * 8 + i % 2);
        }
        uint8_t *plane = tiles + tile * section.tile_bytes;
        write_plane<LOW, LOW>(pairs, 0, BITS == 4 && section.format.levels == LEVELS_IQ4, plane);
        if constexpr (BITS > LOW)
            write_plane<BITS - LOW, LOW>(pairs, LOW, false, plane + plane_bytes(LOW));
    }
}

/* Neighbouring threads take neighbouring rows. */
DEVICE void write_headers(const strip &work, const float *magnifications) {
    constexpr int TURNS = UNPACK_THREADS / TILE_ROWS;
    const int row = threadIdx.x % TILE_ROWS, turn = threadIdx.x / TILE_ROWS;
    const panel_row source = work.source(row);
    const row_writer<panel_row> writer = work.writer(source, row);
    const tile_format format = writer.section.format;
    const int columns = source.is_real && format.scaling != SCALING_NONE ? writer.job.columns : 0;
    const int step = header_columns(format) / writer.section.headers;
    for (int column = turn * step; column < columns; column += TURNS * step)
        if (count_kinds(format))
            writer.write_counts(column, magnifications[row]);
        else
            writer.write_scale(column, magnifications[row]);
    const int size = book_entry_levels(format);
    for (int column = turn * size; has_book(format) && column < columns; column += TURNS * size) {
        const uint32_t index = source.index(format, column);
        const weight_place place = writer.place(column);
        place.code(false).write(index);
        place.code(true).write(index >> 8);
        if (format.levels == LEVELS_NUDGED)
            place.sign().write(index >> format.bits);
    }
}

/* A block for each strip, and the grid's second dimension is for the records. What pads a slot's
 * matrices is never written, and so stays zero. */
KERNEL(UNPACK_THREADS, 3) unpack_experts(const __grid_constant__ cuda_unpacking job) {
    __shared__ float magnifications[TILE_ROWS];
    const strip work(job);
    const cuda_section &section = work.section();
    const tile_format format = section.format;
    if (count_kinds(format)) { /* whose fields are written by OR */
        const int words = work.repacking().target.depth * section.tile_bytes / 4;
        uint32_t *tiles = (uint32_t *)work.tiles();
        for (int at = threadIdx.x; at < words; at += UNPACK_THREADS)
            tiles[at] = 0;
    }
    for (int row = warp_id(); row < TILE_ROWS; row += UNPACK_THREADS / 32) {
        const panel_row source = work.source(row);
        const float times = work.writer(source, row).magnification();
        const float *biases = (const float *)(work.record + source.part.biases_at);
        if (lane_id() == 0)
            magnifications[row] = times;
        if (lane_id() == 0 && source.is_real)
            ((float2 *)section.factors)[work.target_row(row)] = {
                source.factor / times, source.part.biases_at ? biases[work.source_index(row)] : 0};
    }
    __syncthreads();
    write_headers(work, magnifications);
    switch (!has_book(format) ? format.bits : format.levels != LEVELS_NUDGED) {
#define WRITE_CODES(bits) \
    case bits:            \
        return write_codes<bits>(work, magnifications)
        WRITE_CODES(1);
        WRITE_CODES(2);
        WRITE_CODES(3);
        WRITE_CODES(4);
        WRITE_CODES(5);
        WRITE_CODES(6);
        WRITE_CODES(8);
        WRITE_CODES(16);
    }
}
