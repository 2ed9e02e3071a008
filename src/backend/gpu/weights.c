/* Cuts matrices into sheets and brings them to the device, a few megabytes at a time. */
#include "backend/gpu/host.h"

#include "base/buffer.h"

enum { BATCH_BYTES = 8 << 20, UNSETTLED_BYTES = 64 << 20, TASK_ROWS = 16 };

int32_t gpu_unit_columns(weight_format format) {
    return !format_is_quantized(format) || format_bits(format) == 8 || format.group == 16 ? 16 : 32;
}

uint32_t gpu_weights_constants(weight_format format, gpu_kernel_spec *spec) {
    int32_t unit = gpu_unit_columns(format);
    spec->constants[0] = (gpu_constant){"BITS", (uint32_t)format_bits(format)};
    spec->constants[1] = (gpu_constant){"TYPE", format_mode(format) ? FLOAT_BF16 : format.type};
    spec->constants[2] = (gpu_constant){"MODE", format_mode(format)};
    spec->constants[3] = (gpu_constant){"UNIT", (uint32_t)unit};
    return format_is_quantized(format) ? (uint32_t)__builtin_ctz((unsigned)(format.group / unit))
                                       : 0;
}

/* Of one row */
static size_t code_bytes(const weight *matrix) {
    return format_is_quantized(matrix->format)
               ? weight_row_sizes(matrix).values
               : gpu_stride(matrix->columns) * float_bytes(matrix->format.type);
}

static size_t term_bytes(const weight *matrix) {
    row_sizes sizes = weight_row_sizes(matrix);
    return sizes.scales + sizes.biases;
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

/* Some rows of parts that have one format and lie one below the other. */
typedef struct batch {
    const matmul_part *parts;
    int32_t first, count;
    uint8_t *codes; /* NULL if they are used where they lie */
    uint8_t *terms;
    float *bias;
    uint8_t *scratch; /* [thread][scratch_bytes] */
    size_t scratch_bytes;
} batch;

static const matmul_part *find_part(const matmul_part *part, int32_t *row) {
    for (; *row >= part->matrix->rows; part++)
        *row -= part->matrix->rows;
    return part;
}

static void pair_terms(const weight *matrix, weight_row row, uint8_t *terms) {
    size_t bytes = weight_row_sizes(matrix).scales;
    if (format_mode(matrix->format) != MODE_AFFINE)
        memcpy(terms, row.scales, bytes);
    else if (matrix->format.type == FLOAT_F32)
        for (size_t at = 0; at < bytes; at += 4) {
            memcpy(terms + 2 * at, row.scales + at, 4);
            memcpy(terms + 2 * at + 4, row.biases + at, 4);
        }
    else
        for (size_t at = 0; at < bytes; at += 2) {
            memcpy(terms + 2 * at, row.scales + at, 2);
            memcpy(terms + 2 * at + 2, row.biases + at, 2);
        }
}

static void stage_rows(void *context, int32_t task, int32_t thread) {
    const batch *rows = context;
    for (int32_t i = task * TASK_ROWS; i < MIN((task + 1) * TASK_ROWS, rows->count); i++) {
        int32_t at = rows->first + i;
        const matmul_part *part = find_part(rows->parts, &at);
        const weight *matrix = part->matrix;
        weight_row row =
            weight_read_row(matrix, at, rows->scratch + (size_t)thread * rows->scratch_bytes);
        if (rows->codes)
            memcpy(rows->codes + (size_t)i * code_bytes(matrix), row.values,
                   weight_row_sizes(matrix).values);
        pair_terms(matrix, row, rows->terms + (size_t)i * term_bytes(matrix));
        rows->bias[i] = part->bias ? part->bias[at] : 0;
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

static void write_rows(gpu *device, gpu_range range, int32_t first, int32_t count, const void *data,
                       size_t row_bytes) {
    gpu_driver *driver = device->driver;
    size_t bytes = ROUND_UP((size_t)count * row_bytes, 4);
    if (!range.buffer || !data || !bytes)
        return;
    driver->type->write(driver, range.buffer, (uint64_t)first * row_bytes, data, bytes);
    if ((device->unsettled_bytes += bytes) >= UNSETTLED_BYTES) {
        gpu_finish(driver, NULL, 0);
        device->unsettled_bytes = 0;
    }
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

/* Fills a sheet with rows `first` onwards of the parts. */
static void load_sheet(gpu *device, const matmul_part *parts, int32_t part_count, int32_t first,
                       gpu_sheet *sheet) {
    const weight *like = parts->matrix;
    size_t codes = code_bytes(like), terms = term_bytes(like);
    int32_t total = sheet->rows * sheet->members;
    size_t most = ROUND_UP(MIN((size_t)total, DIV_UP(BATCH_BYTES, codes)), 4);
    bool wrapped = wrap_codes(device, parts, first, total, &sheet->codes);
    batch rows = {parts};
    for (int32_t i = 0; i < part_count; i++) {
        rows.scratch_bytes = MAX(rows.scratch_bytes, weight_scratch_bytes(parts[i].matrix));
        if (parts[i].bias && !sheet->bias.buffer)
            sheet->bias = gpu_allocate(device, (uint64_t)total * sizeof(float));
    }
    rows.scratch_bytes = ROUND_UP(rows.scratch_bytes, 64);
    if (!wrapped)
        sheet->codes = gpu_allocate(device, (uint64_t)total * codes);
    sheet->terms =
        terms ? gpu_allocate(device, (uint64_t)total * terms) : device->rooms[ROOM_ZEROS];
    rows.codes = wrapped ? NULL : mem_array(most, codes);
    rows.terms = mem_array(most, terms);
    rows.bias = mem_array(most, sizeof *rows.bias);
    rows.scratch = mem_array((size_t)thread_pool_size(device->workers), rows.scratch_bytes);
    if ((!wrapped && !rows.codes) || !rows.terms || !rows.bias || !rows.scratch)
        (void)error_memory(gpu_failure(device->driver));
    for (int32_t done = 0; done < total && gpu_ok(device->driver); done += rows.count) {
        rows.first = first + done;
        rows.count = MIN((int32_t)most, total - done);
        thread_pool_for(device->workers, DIV_UP(rows.count, TASK_ROWS), stage_rows, &rows);
        write_rows(device, sheet->codes, done, rows.count, rows.codes, codes);
        write_rows(device, sheet->terms, done, rows.count, rows.terms, terms);
        write_rows(device, sheet->bias, done, rows.count, rows.bias, sizeof *rows.bias);
        if (!wrapped)
            forget_rows(&rows);
    }
    free(rows.codes);
    free(rows.terms);
    free(rows.bias);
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
