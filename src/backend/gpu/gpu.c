/* The back end's table, for any driver. */
#include "backend/gpu/host.h"

#include "backend/sampling.h"

#define MAX_BINDING_BYTES (((uint64_t)2 << 30) - 256) /* kernels count in 32 bits */

enum { DRIVER_BYTES = 384 << 20 }; /* for pipelines, uploads and the blocks of its allocator */

/* Buffers take their memory at once, not as it is used, and a small binding holds few rows. */
static backend_advice advise(const gpu_driver *driver) {
    bool large = !driver->unified && driver->binding_bytes >= (uint64_t)1 << 30 &&
                 driver->memory_bytes >= (uint64_t)14 << 30;
    return (backend_advice){.tokens = large ? 2048 : 512,
                            .sequences = large ? 64 : 16,
                            .contexts = 1,
                            .cache_share = driver->unified ? 0.25 : 0.75,
                            .flops = large ? 8e12 : 5e11};
}

backend *gpu_open(const backend_type *type, gpu_driver *driver, const backend_options *options,
                  ingle_error *error) {
    gpu *device = mem_array(1, sizeof *device);
    if (!device) {
        driver->type->close(driver);
        (void)error_memory(error);
        return NULL;
    }
    driver->binding_bytes = MIN(driver->binding_bytes, MAX_BINDING_BYTES) / 16 * 16;
    device->base = (backend){.type = type,
                             .memory_bytes = driver->memory_bytes,
                             .memory_is_free = driver->memory_is_free,
                             .instance_bytes = DRIVER_BYTES,
                             .is_unified = driver->unified,
                             .advice = advise(driver)};
    device->driver = driver;
    device->threads = options->threads;
    device->int8_cache = options->int8_cache;
    return &device->base;
}

void gpu_close(backend *base) {
    gpu *device = (gpu *)base;
    device->driver->type->close(device->driver);
    gpu_plan_free(device);
    arena_free(&device->memory);
    free(device->kernels);
    free(device->launches);
    free(device->matrices);
    free(device);
}

gpu_driver *gpu_driver_of(backend *base) {
    return ((gpu *)base)->driver;
}

bool gpu_measure(backend *base, const program *code, const step_limits *limits,
                 backend_needs *needs, ingle_error *error) {
    return gpu_plan((gpu *)base, code, limits, needs, error);
}

bool gpu_compile(backend *base, const program *code, const step_limits *limits,
                 ingle_error *error) {
    gpu *device = (gpu *)base;
    backend_needs needs;
    if (!gpu_plan(device, code, limits, &needs, error) ||
        !(device->workers = thread_pool_new(device->threads, error)))
        return false;
    gpu_prepare(device);
    base->needs_no_files = !device->driver->type->wrap;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        if (source->kind == OP_EMBED && source->embed.stays_mapped)
            base->needs_no_files = false;
    if (device->driver->type->compile)
        device->driver->type->compile(device->driver, device->workers);
    thread_pool_free(device->workers);
    gpu_finish(device->driver, NULL, 0);
    return error_pass(&device->driver->failure, error);
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static void look_up(gpu *device, const op *source, const step *batch) {
    gpu_rows rows = gpu_rows_at(device, source->output);
    float scale = gpu_scale_of(source->embed.scale);
    for (int32_t row = 0; row < batch->token_count; row++) {
        float *values = device->looked_up + (size_t)row * rows.view.stride + rows.view.column;
        weight_read_floats(source->embed.table, batch->tokens[row], device->table_scratch, values);
        for (int32_t i = 0; i < source->output.width; i++)
            values[i] *= scale;
    }
    device->driver->type->write(device->driver, rows.range.buffer, 0, device->looked_up,
                                (size_t)batch->token_count * rows.view.stride * sizeof(float));
}

/* The step's rows of the buffer of an INPUT or an OUTPUT, and the host's copy of them. */
static gpu_read port_rows(const gpu *device, const op *source, const step *batch) {
    view part = op_port_view(source);
    gpu_rows rows = gpu_rows_at(device, part);
    rows.range.bytes = (uint64_t)step_row_count(batch, gpu_rows_of(device, part)) *
                       rows.view.stride * sizeof(float);
    return (gpu_read){rows.range, device->port_rows[source - device->code->ops]};
}

/* Between a port and that copy. */
static void copy_port(const gpu *device, const op *source, const step *batch) {
    step_copy_port(batch, device->code, source, port_rows(device, source, batch).target,
                   gpu_rows_at(device, op_port_view(source)).view.stride);
}

static void write_port(const gpu *device, const op *source, const step *batch) {
    gpu_read rows = port_rows(device, source, batch);
    copy_port(device, source, batch);
    device->driver->type->write(device->driver, rows.from.buffer, 0, rows.target,
                                (size_t)rows.from.bytes);
}

static gpu_read row_read(const gpu *device, view part, int32_t row, float *target) {
    gpu_rows rows = gpu_rows_at(device, part);
    uint64_t offset = ((uint64_t)row * rows.view.stride + rows.view.column) * sizeof *target;
    return (gpu_read){{rows.range.buffer, offset, (uint64_t)part.width * sizeof *target}, target};
}

static size_t list_reads(const gpu *device, const op *source, const step *batch, size_t count) {
    gpu_read *reads = device->reads;
    if (source->kind == OP_OUTPUT && port_rows(device, source, batch).from.bytes)
        reads[count++] = port_rows(device, source, batch);
    for (int32_t i = 0; source->kind == OP_EXPORT && i < batch->output_count; i++)
        if (batch->outputs[i].hidden)
            reads[count++] = row_read(device, source->input, i, batch->outputs[i].hidden);
    if (source->kind != OP_SAMPLE || !batch->logits_count)
        return count;
    for (int32_t i = 0; i < batch->logits_count; i++)
        if (batch->outputs[i].logits)
            reads[count++] = row_read(device, source->input, i, batch->outputs[i].logits);
    gpu_range results = device->rooms[ROOM_RESULTS];
    results.bytes = (uint64_t)batch->logits_count * sizeof(gpu_result);
    reads[count++] = (gpu_read){results, device->results};
    return count;
}

static void collect(gpu *device, const op *sampler, step *batch) {
    gpu_driver *driver = device->driver;
    for (int32_t i = 0; gpu_ok(driver) && i < batch->logits_count; i++) {
        if (!device->on_host[i]) {
            gpu_collect(&device->results[i], &batch->outputs[i]);
            continue;
        }
        gpu_read logits = row_read(device, sampler->input, i, device->host_logits);
        gpu_finish(driver, &logits, 1);
        sampling_run(&batch->outputs[i], device->host_logits, device->vocab_size,
                     device->sampling_room);
    }
}

void gpu_submit(void *base, step *batch) {
    gpu *device = base;
    gpu_driver *driver = device->driver;
    const program *code = device->code;
    gpu_describe(device, batch);
    driver->type->write(driver, device->rooms[ROOM_STEP].buffer, 0, device->step,
                        (size_t)device->step->words * 4);
    gpu_write_supplied(device, batch);
    device->read_count = 0;
    for (const op *source = code->ops; source < code->ops + code->op_count; source++) {
        if (source->part != batch->part)
            continue;
        if (source->kind == OP_EMBED && source->embed.stays_mapped)
            look_up(device, source, batch);
        if (source->kind == OP_INPUT)
            write_port(device, source, batch);
        device->read_count = list_reads(device, source, batch, device->read_count);
    }
    gpu_launch_all(device, batch);
    driver->type->submit(driver, device->reads, device->read_count);
    device->is_running = true;
}

void gpu_await_step(gpu *device) {
    if (device->is_running)
        device->driver->type->wait(device->driver, device->reads, device->read_count);
    device->is_running = false;
}

bool gpu_wait(void *base, step *batch, ingle_error *error) {
    gpu *device = base;
    gpu_driver *driver = device->driver;
    const program *code = device->code;
    gpu_await_step(device);
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        if (source->kind == OP_SAMPLE && source->part == batch->part)
            collect(device, source, batch);
        else if (source->kind == OP_OUTPUT && source->part == batch->part)
            copy_port(device, source, batch);
    return error_pass(&driver->failure, error);
}
