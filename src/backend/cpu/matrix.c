#include "backend/cpu/matrix.h"

#include "base/memory.h"

enum { TASK_BYTES = 1 << 19, WORD_BYTES = 4 };

static size_t header_bytes(const cpu_matrix *matrix) {
    return 2 * (size_t)matrix->panel_rows * float_bytes(matrix->format.type);
}

static size_t block_bytes(const cpu_matrix *matrix) {
    return (size_t)matrix->format.bits * (size_t)matrix->panel_rows * WORD_BYTES;
}

static size_t panel_bytes(const cpu_matrix *matrix) {
    weight_format format = matrix->format;
    size_t columns = (size_t)matrix->source->columns;
    if (!format.bits)
        return ROUND_UP(columns, BLOCK_COLUMNS) * (size_t)matrix->panel_rows *
               float_bytes(format.type);
    return columns / (size_t)format.group * header_bytes(matrix) +
           columns / BLOCK_COLUMNS * block_bytes(matrix);
}

const cpu_matrix *cpu_matrices_find(const cpu_matrices *set, const weight *source) {
    for (size_t i = 0; i < set->count; i++)
        if (set->items[i].source == source)
            return &set->items[i];
    return NULL;
}

cpu_matrix cpu_matrix_plan(const weight *source, int32_t members, int32_t panel_rows) {
    cpu_matrix matrix = {source, panel_format(source->format), source->rows / members, panel_rows};
    matrix.member_panels = DIV_UP(matrix.member_rows, panel_rows);
    matrix.panel_count = members * matrix.member_panels;
    matrix.panel_bytes = panel_bytes(&matrix);
    return matrix;
}

bool cpu_matrices_add(cpu_matrices *set, cpu_matrix planned) {
    if (cpu_matrices_find(set, planned.source))
        return true;
    if (!MEM_GROW(set->items, set->capacity, set->count + 1))
        return false;
    set->items[set->count++] = planned;
    set->bytes += planned.panel_bytes * (size_t)planned.panel_count;
    return true;
}

void cpu_matrices_free(cpu_matrices *set) {
    mem_release(set->memory, set->bytes);
    free(set->items);
}

/* ---- Packing --------------------------------------------------------------------------------- */

#define SPECIALIZED static inline __attribute__((always_inline))

/* Writes a block's codes as `bits` words, `stride` bytes apart. */
SPECIALIZED void pack_block(const uint8_t *codes, const int bits, uint8_t *target, size_t stride) {
    uint32_t word = 0;
#pragma GCC unroll 8
    for (int unit = 0; unit < BLOCK_UNITS; unit++, codes += WORD_BYTES) {
        const int shift = unit * bits % 8, low = MIN(bits, 8 - shift);
        uint32_t four;
        memcpy(&four, codes, sizeof four);
        uint32_t fitting = four & ((1u << low) - 1) * 0x01010101u;
        word |= fitting << shift;
        if (shift + bits >= 8) {
            memcpy(target, &word, sizeof word);
            target += stride;
            word = (four ^ fitting) >> low;
        }
    }
}

SPECIALIZED void copy_float(uint8_t *target, size_t to, const uint8_t *source, size_t from,
                            float_type type) {
    if (type == FLOAT_F32)
        memcpy(target + to * 4, source + from * 4, 4);
    else
        memcpy(target + to * 2, source + from * 2, 2);
}

SPECIALIZED void pack_codes(const cpu_matrix *matrix, weight_row row, const uint8_t *codes,
                            uint8_t *panel, size_t lane, const int bits) {
    const weight_format format = matrix->format;
    const size_t rows = (size_t)matrix->panel_rows, stride = rows * WORD_BYTES;
    const size_t groups = (size_t)(matrix->source->columns / format.group);
    const size_t header = header_bytes(matrix);
    for (size_t group = 0; group < groups; group++) {
        copy_float(panel, lane, row.scales, group, format.type);
        copy_float(panel, rows + lane, row.biases, group, format.type);
        panel += header;
        for (int32_t done = 0; done < format.group; done += BLOCK_COLUMNS) {
            pack_block(codes, bits, panel + lane * WORD_BYTES, stride);
            codes += BLOCK_COLUMNS;
            panel += bits * stride;
        }
    }
}

/* The most that read_row needs beyond the weight's own scratch space. */
enum { COLUMN_ROOM_BYTES = 6 };

/* Reads a row in the panels' format, with any codes spread to a byte each at the start of `room`.
 */
static weight_row read_row(const cpu_matrix *matrix, int32_t index, void *scratch, uint8_t *room) {
    static const uint8_t doubled[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const weight *source = matrix->source;
    size_t columns = (size_t)source->columns;
    if (source->format.mode && !matrix->format.bits) {
        float *values = (float *)room;
        uint8_t *halves = (uint8_t *)(values + columns);
        weight_read_floats(source, index, scratch, values);
        for (size_t i = 0; i < columns; i++)
            float_store(FLOAT_BF16, halves, i, values[i]);
        return (weight_row){halves, halves, halves};
    }
    weight_row row = weight_read_row(source, index, scratch);
    if (source->format.bits)
        weight_unpack_codes(row.values, source->format.bits, source->columns, room);
    if (!source->format.mode)
        return row;
    for (size_t i = 0; i < columns; i++)
        room[i] = doubled[room[i]];
    for (size_t i = 0; i < columns / BLOCK_COLUMNS; i++) {
        float scale = float_from_bits((uint32_t)row.scales[i] << 23) / 2;
        float_store(FLOAT_BF16, room + columns, i, scale);
        float_store(FLOAT_BF16, room + 2 * columns, i, -12 * scale);
    }
    return (weight_row){room, room + columns, room + 2 * columns};
}

static void pack_row(const cpu_matrix *matrix, int32_t index, uint8_t *scratch) {
    const weight_format format = matrix->format;
    const size_t rows = (size_t)matrix->panel_rows, columns = (size_t)matrix->source->columns;
    uint8_t *codes = scratch + ROUND_UP(weight_scratch_bytes(matrix->source), 16);
    weight_row row = read_row(matrix, index, scratch, codes);
    size_t own = (size_t)(index % matrix->member_rows), lane = own % rows;
    size_t first_panel = (size_t)(index / matrix->member_rows) * (size_t)matrix->member_panels;
    uint8_t *panel = matrix->panels + (first_panel + own / rows) * matrix->panel_bytes;
    if (!format.bits) {
        for (size_t column = 0; column < columns; column++)
            copy_float(panel, column * rows + lane, row.values, column, format.type);
        return;
    }
    switch (format.bits) {
#define PACK_WIDTH(bits)                                   \
    case bits:                                             \
        pack_codes(matrix, row, codes, panel, lane, bits); \
        break
        PACK_WIDTH(2);
        PACK_WIDTH(3);
        PACK_WIDTH(4);
        PACK_WIDTH(5);
        PACK_WIDTH(6);
    default:
        pack_codes(matrix, row, codes, panel, lane, 8);
    }
}

typedef struct packing {
    const cpu_matrices *set;
    uint8_t *scratch;
    size_t thread_bytes;
} packing;

/* The rows of the panels that begin before `at`. */
static int32_t rows_before(const cpu_matrix *matrix, const uint8_t *at) {
    size_t panels =
        at > matrix->panels ? DIV_UP((size_t)(at - matrix->panels), matrix->panel_bytes) : 0;
    int32_t count = (int32_t)MIN(panels, (size_t)matrix->panel_count);
    return count / matrix->member_panels * matrix->member_rows +
           count % matrix->member_panels * matrix->panel_rows;
}

/* Packs the panels that begin in one stretch of memory, so that threads seldom share a page. */
static void pack_task(void *context, int32_t task, int32_t thread) {
    const packing *job = context;
    size_t offset = (size_t)task * TASK_BYTES;
    const uint8_t *begin = job->set->memory + offset;
    const uint8_t *end = begin + MIN(TASK_BYTES, job->set->bytes - offset);
    uint8_t *scratch = job->scratch + (size_t)thread * job->thread_bytes;
    for (size_t i = 0; i < job->set->count && job->set->items[i].panels < end; i++) {
        const cpu_matrix *matrix = &job->set->items[i];
        const weight *source = matrix->source;
        int32_t first = rows_before(matrix, begin), last = rows_before(matrix, end);
        for (int32_t row = first; row < last; row++)
            pack_row(matrix, row, scratch);
        /* A page fault maps the pages around it too, so go back over the previous task's rows. */
        int32_t from = MAX(0, 2 * first - last);
        if (first < last)
            weight_forget_rows(source, from, last - from);
    }
}

bool cpu_matrices_pack(cpu_matrices *set, team *workers, ingle_error *error) {
    set->memory = mem_reserve(set->bytes, true);
    if (!set->memory)
        return error_memory(error);
    packing job = {.set = set};
    uint8_t *next = set->memory;
    for (size_t i = 0; i < set->count; i++) {
        cpu_matrix *matrix = &set->items[i];
        matrix->panels = next;
        next += matrix->panel_bytes * (size_t)matrix->panel_count;
        size_t needed = weight_scratch_bytes(matrix->source) + 16 +
                        (size_t)matrix->source->columns * COLUMN_ROOM_BYTES;
        job.thread_bytes = MAX(job.thread_bytes, ROUND_UP(needed, 128));
    }
    job.scratch = mem_array((size_t)team_size(workers), job.thread_bytes);
    if (!job.scratch)
        return error_memory(error);
    team_for(workers, (int32_t)DIV_UP(set->bytes, TASK_BYTES), pack_task, &job);
    free(job.scratch);
    for (size_t i = 0; i < set->count; i++)
        weight_forget_rows(set->items[i].source, 0, set->items[i].source->rows);
    return true;
}

/* ---- Reading back ---------------------------------------------------------------------------- */

static unsigned block_code(const uint8_t *words, size_t stride, int32_t bits, int32_t column) {
    int32_t bit = column / 4 * bits;
    const uint8_t *byte = words + (size_t)(bit / 8) * stride + column % 4;
    unsigned pair = *byte | (bit % 8 + bits > 8 ? (unsigned)byte[stride] << 8 : 0);
    return pair >> bit % 8 & ((1u << bits) - 1);
}

void cpu_matrix_read_row(const cpu_matrix *matrix, int32_t row, float *values) {
    const weight_format format = matrix->format;
    const size_t rows = (size_t)matrix->panel_rows, stride = rows * WORD_BYTES;
    const size_t lane = (size_t)row % rows, columns = (size_t)matrix->source->columns;
    const uint8_t *panel = matrix->panels + (size_t)row / rows * matrix->panel_bytes;
    if (!format.bits) {
        for (size_t column = 0; column < columns; column++)
            values[column] = float_load(format.type, panel, column * rows + lane);
        return;
    }
    for (const float *end = values + columns; values < end;) {
        float scale = float_load(format.type, panel, lane);
        float bias = float_load(format.type, panel, rows + lane);
        panel += header_bytes(matrix);
        for (int32_t done = 0; done < format.group; done += BLOCK_COLUMNS) {
            const uint8_t *words = panel + lane * WORD_BYTES;
            for (int32_t column = 0; column < BLOCK_COLUMNS; column++)
                *values++ = scale * (float)block_code(words, stride, format.bits, column) + bias;
            panel += block_bytes(matrix);
        }
    }
}
