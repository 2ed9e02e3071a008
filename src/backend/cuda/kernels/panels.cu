/* Turns experts from the CPU's panels, as cpu/kernels.h and cpu/runs.h describe them, into the
 * tiles that repack.cu would make. This runs between a step's kernels, so it has to be quick. */
#include "backend/cuda/kernels/panels_arguments.h"
#include "backend/cuda/kernels/repack.cuh"

#include <cuda_bf16.h>

constexpr int PANEL_BLOCK = 32; /* columns */

/* As source_row. Every array of a panel ends in a dimension for its rows. */
struct panel_row {
    const cuda_panels &part;
    const cuda_format &format;
    const uint8_t *panel;
    int lane;
    bool is_real; /* and not a row that pads a tile */
    float factor = 1;

    DEVICE panel_row(const cuda_panels &own, const uint8_t *record, int row)
        : part(own), format(own.job.format), is_real(row < own.job.member_rows) {
        row = is_real ? row : 0;
        panel = record + part.panels_at + (row >> shift_of(part.panel_rows)) * part.panel_bytes;
        lane = row & (part.panel_rows - 1);
        if (format.scales == SCALES_E4M3_TIMES)
            factor = at<float>(panel, 0);
        if (format.codes == CODES_BOOK)
            factor = format.book_factor;
    }

    static DEVICE int shift_of(int power) {
        return 31 - __clz(power);
    }

    template <class T> DEVICE const T &at(const uint8_t *array, int index) const {
        return ((const T *)array)[index * part.panel_rows + lane];
    }

    DEVICE const uint8_t *after(const uint8_t *array, int row_bytes) const {
        return array + row_bytes * part.panel_rows;
    }

    DEVICE float item(const uint8_t *array, int index) const {
        return format.type == FLOAT_F32   ? at<float>(array, index)
               : format.type == FLOAT_F16 ? (float)at<half>(array, index)
                                          : (float)at<nv_bfloat16>(array, index);
    }

    DEVICE uint32_t byte_in_words(const uint8_t *array, int index) const {
        return ((const uint8_t *)&at<uint32_t>(array, index >> 2))[index & 3];
    }

    DEVICE const uint8_t *header(int column) const {
        const cpu_spans &spans = part.spans;
        return after(panel, spans.lead +
                                (column >> shift_of(spans.columns)) * (spans.header + spans.body));
    }

    DEVICE const uint8_t *body(int column) const {
        const bool is_last = (column | (part.spans.columns - 1)) + 1 >= part.job.columns;
        return after(header(column), is_last ? part.spans.last_header : part.spans.header);
    }

    /* Within its span, like the next. */
    DEVICE int group(int column) const {
        return (column & (part.spans.columns - 1)) >> shift_of(format.group);
    }

    DEVICE int block(int column) const {
        return (column & (part.spans.columns - 1)) / PANEL_BLOCK;
    }

    DEVICE float unit(int column, int kind) const {
        return at<half>(header(column), kind);
    }

    DEVICE int count(int column, int kind) const {
        const int own = group(column);
        if (format.codes == CODES_BOOK)
            return 2 * (byte_in_words(after(header(column), 2), own / 2) >> own % 2 * 4 & 15) + 1;
        if (format.scales != SCALES_STEPPED)
            return byte_in_words(header(column), own);
        if (format.offset != OFFSET_MINIMUM)
            return (int8_t)byte_in_words(after(header(column), 2), own);
        const uint8_t *steps = after(header(column), 4);
        return format.group == 16 ? byte_in_words(steps, own) >> 4 * kind & 15
                                  : byte_in_words(steps, own + 8 * kind);
    }

    DEVICE float scale(int column) const {
        if (format.scales == SCALES_STEPPED || format.codes == CODES_BOOK)
            return unit(column, 0) * count(column, 0);
        if (format.scales == SCALES_FLOAT)
            return format.codes == CODES_E4M3 ? at<float>(header(column), 0)
                                              : item(header(column), group(column));
        return format.scales == SCALES_E8M0 ? ldexpf(1, count(column, 0) - 127)
                                            : small_float(count(column, 0), 8);
    }

    DEVICE float bias(int column) const {
        return format.offset == OFFSET_BIAS      ? item(header(column), 1)
               : format.offset == OFFSET_MINIMUM ? -unit(column, 1) * count(column, 1)
                                                 : 0;
    }

    /* Only for floats. */
    DEVICE float value(int column) const {
        return column < part.job.columns ? item(panel, column) : 0;
    }

    /* Of a codebook's entry. The sign of a nudged one follows it. */
    DEVICE uint32_t index(tile_format tiles, int column) const {
        const int count = SUPER_COLUMNS / book_entry_levels(tiles);
        const int bits = high_bits(tiles), plane = count * bits / 8;
        const int own = column % SUPER_COLUMNS / book_entry_levels(tiles);
        const uint8_t *lows = body(column);
        const uint32_t high =
            bits ? at<uint8_t>(lows, count + (own & (plane - 1))) >> (own >> shift_of(plane)) * bits
                 : 0;
        return at<uint8_t>(lows, own) | (high & ((1 << bits) - 1)) << 8;
    }

    static DEVICE int high_bits(tile_format tiles) {
        return tiles.bits - 8 + (tiles.levels == LEVELS_NUDGED);
    }

    /* Two neighbouring columns of a block's word, a byte in each half. */
    DEVICE uint32_t two_bytes(const uint8_t *words, int word, int q) const {
        return __byte_perm(at<uint32_t>(words, word), 0, q % 2 ? 0x4342 : 0x4140);
    }

    /* The codes of columns 2q and 2q + 1 of each octet of a block, in the halves of a word. With 1
     * bit, a codebook's signs. */
    template <int BITS>
    DEVICE void read_block(tile_format tiles, int column, int q, float times,
                           uint32_t *codes) const {
        const uint8_t *words = BITS == 16 ? NULL : body(column);
        if (BITS == 1)
            words = after(words, SUPER_COLUMNS / book_entry_levels(tiles) * tiles.bits / 8);
        if (BITS != 16)
            words = after(words, block(column) * BITS * 4);
        UNROLLED
        for (int octet = 0; octet < 4; octet++) {
            const int first = column + 8 * octet + 2 * q, bit = (2 * octet + q / 2) * BITS;
            uint32_t both;
            if (BITS == 16) {
                both = round_pair(value(first) * times, value(first + 1) * times);
            } else if (BITS == 1) {
                both = two_bytes(words, 0, q) >> (q / 2 * 4 + 3 - octet);
            } else if (BITS == 8 && format.codes == CODES_E4M3) {
                both = __byte_perm(at<uint16_t>(words, 4 * octet + q), 0, 0x4140);
            } else {
                both = two_bytes(words, BITS == 4 ? octet : bit / 8, q);
                if (8 % BITS && bit % 8 + BITS > 8)
                    both |= two_bytes(words, bit / 8 + 1, q) << 8;
                both >>= bit % 8;
            }
            codes[2 * octet] = both & ((1 << BITS) - 1) * BOTH_HALVES;
        }
    }
};

/* A block's work: TILE_ROWS rows of one slot's section. */
struct strip {
    const cuda_unpacking &job;
    const uint8_t *record;
    int first_part, first_row; /* in the member */

    DEVICE strip(const cuda_unpacking &all)
        : job(all), record(all.records + blockIdx.y * all.record_bytes) {
        first_part = blockIdx.x >= job.parts[2].first_strip
                         ? 2
                         : job.parts[1].first_strip && blockIdx.x >= job.parts[1].first_strip;
        first_row = (blockIdx.x - job.parts[first_part].first_strip) * TILE_ROWS;
    }

    DEVICE const cuda_repack &repacking() const {
        return job.parts[first_part].job;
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
        return {from.part.job, section(), from, target_row(row)};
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
