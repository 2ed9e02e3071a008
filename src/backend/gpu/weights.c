/* Cuts matrices into sheets and brings them to the device, a few megabytes at a time. */
#include "backend/gpu/host.h"

#include "base/buffer.h"

enum { BATCH_BYTES = 8 << 20, UNSETTLED_BYTES = 64 << 20 };
enum { TASK_ROWS = 32 }; /* so that no two threads transpose one tile of a checkpoint */

/* A unit's codes are whole words, and so are 16 of NVFP4's. */
int32_t gpu_unit_columns(weight_format format) {
    if (format_table[format.id].scales == SCALES_STEPPED)
        return 32;
    return !format_is_quantized(format) || format_bits(format) == 8 || format.group == 16 ? 16 : 32;
}

uint32_t gpu_weights_constants(weight_format format, gpu_kernel_spec *spec) {
    const format_traits *traits = &format_table[format.id];
    int32_t unit = gpu_unit_columns(format), group = format.group ? format.group : unit;
    const gpu_constant own[] = {{"BITS", (uint32_t)traits->bits},
                                {"TYPE", traits->scales == SCALES_FLOAT ? format.type : FLOAT_BF16},
                                {"CODES", traits->codes},
                                {"SCALES", traits->scales},
                                {"OFFSET", traits->offset},
                                {"UNIT", (uint32_t)unit},
                                {"UNIT_GROUPS", group < unit ? 2 : 1}};
    gpu_constant *end = spec->constants;
    while (end->name)
        end++;
    memcpy(end, own, sizeof own);
    return format_is_quantized(format) ? (uint32_t)__builtin_ctz((unsigned)DIV_UP(group, unit)) : 0;
}

/* Of one row */
static size_t code_bytes(const weight *matrix) {
    return format_is_quantized(matrix->format)
               ? weight_row_sizes(matrix).values
               : gpu_stride(matrix->columns) * float_bytes(matrix->format.type);
}

static size_t factor_bytes(const weight *matrix) {
    return format_table[matrix->format.id].scales == SCALES_E4M3_TIMES ? sizeof(float) : 0;
}

/* Less any factor */
static size_t term_bytes(const weight *matrix) {
    row_sizes sizes = weight_row_sizes(matrix);
    return sizes.scales + sizes.biases - factor_bytes(matrix);
}

/* Codes are always longer than their terms. */
static int32_t most_sheet_rows(const gpu *device, const weight *matrix) {
    uint64_t rows = (device->driver->binding_bytes - 16) / code_bytes(matrix);
    rows = MIN(rows, (uint64_t)GPU_MAX_GRID * GPU_FEW_ROWS);
    return (int32_t)(rows > GPU_TILE_ROWS ? rows - rows % GPU_TILE_ROWS : rows);
}

bool gpu_weights_plan(const gpu *device, const op *source, uint64_t *bytes, ingle_error *error) {
    const weight *matrices[MATMUL_MAX_PARTS];
    if (source->kind == OP_EMBED && source->embed.stays_mapped)
        return true;
    for (int32_t i = 0, count = op_weights(source, matrices); i < count; i++) {
        const weight *matrix = matrices[i];
        if (!most_sheet_rows(device, matrix))
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "a row of %s is longer than the %s that this GPU can bind",
                             matrix->name, string_bytes(device->driver->binding_bytes).text);
        *bytes += (uint64_t)matrix->rows * (code_bytes(matrix) - weight_row_sizes(matrix).values);
        if (source->kind == OP_EXPERTS && router_experts(&source->experts.router) > 1 &&
            source->experts.parts[i].bias)
            *bytes += (uint64_t)matrix->rows * sizeof(float);
    }
    return true;
}

/* ---- Loading --------------------------------------------------------------------------------- */

enum { CODES, TERMS, FACTORS, BIAS, ARRAYS };

/* What a sheet has of one kind for each row. */
typedef struct row_array {
    size_t row_bytes; /* 0 if there is nothing to copy */
    gpu_buffer *buffer;
    uint64_t offset;
    uint8_t *staged; /* room for a batch, unless the buffer can be filled directly */
    uint8_t *rows;   /* where the batch goes */
} row_array;

/* Some rows of parts that have one format and lie one below the other. */
typedef struct batch {
    const matmul_part *parts;
    int32_t first, count;
    row_array arrays[ARRAYS];
    uint8_t *scratch; /* [thread][scratch_bytes] */
    size_t scratch_bytes;
} batch;

static const matmul_part *find_part(const matmul_part *part, int32_t *row) {
    for (; *row >= part->matrix->rows; part++)
        *row -= part->matrix->rows;
    return part;
}

static void interleave(const uint8_t *first, const uint8_t *second, size_t bytes, size_t each,
                       uint8_t *pairs) {
    for (size_t at = 0; at < bytes; at += each) {
        memcpy(pairs + 2 * at, first + at, each);
        memcpy(pairs + 2 * at + each, second + at, each);
    }
}

/* So that one load has a group's scale and its offset. */
static void pair_terms(const weight *matrix, weight_row row, uint8_t *terms) {
    enum { STEPS = SUPER_COLUMNS / 32, SUPER_BYTES = SUPER_UNIT_BYTES + 2 * STEPS };
    offset_kind offset = format_table[matrix->format.id].offset;
    size_t bytes = weight_row_sizes(matrix).scales;
    if (offset == OFFSET_BIAS && matrix->format.type == FLOAT_F32)
        interleave(row.scales, row.biases, bytes, 4, terms);
    else if (offset == OFFSET_BIAS)
        interleave(row.scales, row.biases, bytes, 2, terms);
    else
        memcpy(terms, row.scales + factor_bytes(matrix), term_bytes(matrix));
    if (offset == OFFSET_MINIMUM && matrix->format.group == 32)
        for (size_t at = SUPER_UNIT_BYTES; at < bytes; at += SUPER_BYTES)
            interleave(row.scales + at, row.scales + at + STEPS, STEPS, 1, terms + at);
}

static void stage_rows(void *context, int32_t task, int32_t thread) {
    const batch *rows = context;
    for (int32_t i = task * TASK_ROWS; i < MIN((task + 1) * TASK_ROWS, rows->count); i++) {
        int32_t at = rows->first + i;
        const matmul_part *part = find_part(rows->parts, &at);
        const weight *matrix = part->matrix;
        weight_row row =
            weight_read_row(matrix, at, rows->scratch + (size_t)thread * rows->scratch_bytes);
        uint8_t *to[ARRAYS] = {0};
        for (int kind = 0; kind < ARRAYS; kind++)
            if (rows->arrays[kind].row_bytes)
                to[kind] = rows->arrays[kind].rows + (size_t)i * rows->arrays[kind].row_bytes;
        if (to[CODES])
            memcpy(to[CODES], row.values, weight_row_sizes(matrix).values);
        if (to[TERMS])
            pair_terms(matrix, row, to[TERMS]);
        if (to[FACTORS])
            memcpy(to[FACTORS], row.scales, sizeof(float));
        if (to[BIAS])
            memcpy(to[BIAS], part->bias ? &part->bias[at] : &(float){0}, sizeof(float));
    }
}

static void forget_rows(const batch *rows) {
    for (int32_t done = 0; done < rows->count;) {
        int32_t at = rows->first + done;
        const weight *matrix = find_part(rows->parts, &at)->matrix;
        int32_t count = MIN(rows->count - done, matrix->rows - at);
        weight_forget_rows(matrix, at, count);
        done += count;
    }
}

static void write_bytes(gpu *device, gpu_buffer *target, uint64_t offset, const void *data,
                        size_t bytes) {
    gpu_driver *driver = device->driver;
    driver->type->write(driver, target, offset, data, ROUND_UP(bytes, 4));
    if ((device->unsettled_bytes += bytes) >= UNSETTLED_BYTES) {
        gpu_finish(driver, NULL, 0);
        device->unsettled_bytes = 0;
    }
}

/* `done` rows of the sheet come before the batch. */
static void load_batch(gpu *device, batch *rows, int32_t done) {
    uint64_t offsets[ARRAYS];
    for (int kind = 0; kind < ARRAYS; kind++) {
        row_array *array = &rows->arrays[kind];
        offsets[kind] = array->offset + (uint64_t)done * array->row_bytes;
        array->rows = array->staged;
        if (array->row_bytes && !array->staged)
            array->rows = (uint8_t *)device->driver->type->contents(array->buffer) + offsets[kind];
    }
    thread_pool_for(device->workers, DIV_UP(rows->count, TASK_ROWS), stage_rows, rows);
    for (int kind = 0; kind < ARRAYS; kind++) {
        const row_array *array = &rows->arrays[kind];
        if (array->staged)
            write_bytes(device, array->buffer, offsets[kind], array->staged,
                        (size_t)rows->count * array->row_bytes);
    }
    if (rows->arrays[CODES].row_bytes)
        forget_rows(rows);
}

static bool wrap_codes(const gpu *device, const matmul_part *parts, int32_t first, int32_t count,
                       gpu_range *codes) {
    gpu_driver *driver = device->driver;
    const weight *matrix = find_part(parts, &first)->matrix;
    size_t row_bytes = code_bytes(matrix);
    return driver->type->wrap && matrix->source == WEIGHT_STORED && matrix->mapped &&
           first + count <= matrix->rows && row_bytes == weight_row_sizes(matrix).values &&
           driver->type->wrap(driver, matrix->data.values + (size_t)first * row_bytes,
                              (uint64_t)count * row_bytes, codes);
}

/* Takes the buffers for rows `first` onwards of the parts. */
static void make_arrays(gpu *device, const matmul_part *parts, int32_t part_count, int32_t first,
                        gpu_sheet *sheet, row_array *arrays) {
    const weight *like = parts->matrix;
    size_t codes = code_bytes(like), terms = term_bytes(like), factor = factor_bytes(like);
    uint64_t total = (uint64_t)sheet->rows * (uint64_t)sheet->members;
    if (!wrap_codes(device, parts, first, (int32_t)total, &sheet->codes)) {
        sheet->codes = gpu_allocate(device, total * codes);
        arrays[CODES] = (row_array){codes, sheet->codes.buffer};
    }
    uint64_t factors = ROUND_UP(total * terms, 4);
    sheet->terms =
        terms ? gpu_allocate(device, factors + total * factor) : device->rooms[ROOM_ZEROS];
    arrays[TERMS] = (row_array){terms, sheet->terms.buffer};
    arrays[FACTORS] = (row_array){factor, sheet->terms.buffer, factors};
    for (int32_t i = 0; i < part_count && !arrays[BIAS].row_bytes; i++)
        if (parts[i].bias) {
            sheet->bias = gpu_allocate(device, total * sizeof(float));
            arrays[BIAS] = (row_array){sizeof(float), sheet->bias.buffer};
        }
}

static void load_sheet(gpu *device, const matmul_part *parts, int32_t part_count, int32_t first,
                       gpu_sheet *sheet) {
    int32_t total = sheet->rows * sheet->members;
    size_t most =
        ROUND_UP(MIN((size_t)total, DIV_UP(BATCH_BYTES, code_bytes(parts->matrix))), TASK_ROWS);
    batch rows = {parts};
    make_arrays(device, parts, part_count, first, sheet, rows.arrays);
    for (int32_t i = 0; i < part_count; i++)
        rows.scratch_bytes = MAX(rows.scratch_bytes, weight_scratch_bytes(parts[i].matrix));
    rows.scratch_bytes = ROUND_UP(rows.scratch_bytes, 64);
    bool ok =
        (rows.scratch = mem_array((size_t)thread_pool_size(device->workers), rows.scratch_bytes));
    for (row_array *array = rows.arrays; ok && array < rows.arrays + ARRAYS; array++)
        if (array->row_bytes && !device->driver->type->contents)
            ok = (array->staged = mem_array(most, array->row_bytes));
    if (!ok)
        (void)error_memory(gpu_failure(device->driver));
    for (int32_t done = 0; done < total && gpu_ok(device->driver); done += rows.count) {
        rows.first = first + done;
        rows.count = MIN((int32_t)most, total - done);
        load_batch(device, &rows, done);
    }
    for (int kind = 0; kind < ARRAYS; kind++)
        free(rows.arrays[kind].staged);
    free(rows.scratch);
}

/* A sheet has whole members, or some rows of one. Counts them if `made` has no room. */
static void cut_sheets(gpu *device, const matmul_part *parts, int32_t part_count, int32_t members,
                       int32_t first_row, gpu_matrix *made) {
    const weight *like = parts->matrix;
    int32_t rows = 0, most = most_sheet_rows(device, like);
    for (int32_t i = 0; i < part_count; i++)
        rows += parts[i].matrix->rows / members;
    int32_t together = MAX(most / rows, 1);
    for (int32_t member = 0; member < members; member += together)
        for (int32_t row = 0; row < rows; row += most, made->count++) {
            if (!made->sheets)
                continue;
            gpu_sheet *sheet = &made->sheets[made->count];
            *sheet = (gpu_sheet){.format = like->format,
                                 .columns = like->columns,
                                 .first_row = first_row + row,
                                 .rows = MIN(most, rows - row),
                                 .first_member = member,
                                 .members = MIN(together, members - member)};
            load_sheet(device, parts, part_count, member * rows + row, sheet);
        }
}

/* Neighbours of one format share sheets, and so launches. */
static void cut_runs(gpu *device, const matmul_part *parts, int32_t count, int32_t members,
                     gpu_matrix *made) {
    for (int32_t first = 0, end = 0, row = 0; first < count; first = end) {
        int32_t first_row = row;
        weight_format format = parts[first].matrix->format;
        for (; end < count && formats_equal(parts[end].matrix->format, format); end++)
            row += parts[end].matrix->rows;
        cut_sheets(device, parts + first, end - first, members, first_row, made);
    }
}

gpu_matrix gpu_weights_load(gpu *device, const matmul_part *parts, int32_t count, int32_t members) {
    bool is_sole = count == 1 && members == 1 && !parts->bias;
    gpu_matrix made = {is_sole ? parts->matrix : NULL};
    for (size_t i = 0; is_sole && i < device->matrix_count; i++)
        if (device->matrices[i].sole == made.sole)
            return device->matrices[i];
    cut_runs(device, parts, count, members, &made);
    made.sheets = gpu_array(device, (size_t)made.count, sizeof *made.sheets);
    made.count = 0;
    if (!made.sheets)
        return made;
    cut_runs(device, parts, count, members, &made);
    if (MEM_GROW(device->matrices, device->matrix_capacity, device->matrix_count + 1))
        device->matrices[device->matrix_count++] = made;
    else
        (void)error_memory(gpu_failure(device->driver));
    return made;
}
