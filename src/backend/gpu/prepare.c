/* Takes the planned memory, and prepares the launches of each op. */
#include "backend/gpu/host.h"

#include "backend/sampling.h"

enum { SMALL_THREADS = 64 };

void *gpu_array(gpu *device, size_t count, size_t item_bytes) {
    void *items = arena_array(&device->memory, count, item_bytes);
    if (!items)
        (void)error_memory(gpu_failure(device->driver));
    return items;
}

gpu_range gpu_allocate(gpu *device, uint64_t bytes) {
    bytes = ROUND_UP(MAX(bytes, 1), 16);
    return (gpu_range){device->driver->type->buffer(device->driver, bytes), 0, bytes};
}

gpu_range gpu_upload(gpu *device, const void *values, size_t count) {
    if (!values)
        return device->rooms[ROOM_ZEROS];
    gpu_range range = gpu_allocate(device, count * sizeof(uint32_t));
    device->driver->type->write(device->driver, range.buffer, 0, values, count * sizeof(uint32_t));
    return range;
}

/* A kernel's name decides all but its threads and the values of its constants. */
static bool is_same_kernel(const gpu_kernel_spec *a, const gpu_kernel_spec *b) {
    bool same = strcmp(a->name, b->name) == 0 && a->threads == b->threads;
    for (int i = 0; same && i < GPU_MAX_CONSTANTS; i++)
        same = a->constants[i].value == b->constants[i].value;
    return same;
}

static gpu_kernel *find_kernel(gpu *device, const gpu_kernel_spec *spec) {
    for (size_t i = 0; i < device->kernel_count; i++)
        if (is_same_kernel(&device->kernels[i].spec, spec))
            return device->kernels[i].kernel;
    gpu_kernel *kernel = device->driver->type->kernel(device->driver, spec);
    device->kernels[device->kernel_count++] = (gpu_known_kernel){*spec, kernel};
    return kernel;
}

void gpu_add(gpu *device, gpu_kernel_spec spec, gpu_launch launch, const void *arguments,
             size_t argument_bytes, const gpu_range *ranges) {
    gpu_driver *driver = device->driver;
    if (!MEM_GROW(device->kernels, device->kernel_capacity, device->kernel_count + 1) ||
        !MEM_GROW(device->launches, device->launch_capacity, device->launch_count + 1))
        (void)error_memory(gpu_failure(driver));
    if (launch.x > GPU_MAX_GRID || launch.z > GPU_MAX_GRID)
        error_write(gpu_failure(driver), INGLE_ERROR_UNSUPPORTED,
                    "the model is too wide for this GPU's \"%s\" kernel; use --device cpu",
                    spec.name);
    if (!gpu_ok(driver))
        return;
    uint8_t padded[GPU_MAX_ARGUMENT_BYTES] = {0};
    gpu_range bound[GPU_MAX_BINDINGS] = {device->rooms[ROOM_STEP]};
    memcpy(padded, arguments, argument_bytes);
    memcpy(bound + 1, ranges, (spec.binding_count - 1) * sizeof *ranges);
    launch.call = driver->type->call(driver, find_kernel(device, &spec), padded, bound);
    launch.op = device->present_op;
    device->launches[device->launch_count++] = launch;
}

/* ---- Ops on rows ----------------------------------------------------------------------------- */

gpu_range gpu_unless_same(const gpu *device, gpu_rows input, gpu_rows output, uint32_t *same) {
    *same = input.range.buffer == output.range.buffer;
    return *same ? device->rooms[ROOM_ZEROS] : input.range;
}

void gpu_add_norm(gpu *device, gpu_rows input, gpu_rows output, int32_t width, row_kind rows,
                  op_norm norm) {
    gpu_kernel_spec spec = {"norm",
                            norm.slice > 512 ? GPU_ROW_THREADS : SMALL_THREADS,
                            4,
                            1 << 3,
                            {{"SLICE", (uint32_t)norm.slice}}};
    gpu_norm job = {input.view,        output.view,  .has_gain = norm.gain != NULL,
                    .adds = norm.adds, norm.epsilon, gpu_scale_of(norm.scale)};
    gpu_range source = gpu_unless_same(device, input, output, &job.same);
    gpu_launch launch = {(uint32_t)(width / norm.slice), 1, BY_ROWS, (int32_t)rows};
    GPU_ADD_LAUNCH(device, spec, launch, job, gpu_upload(device, norm.gain, (size_t)norm.slice),
                   source, output.range);
}

void gpu_add_gate(gpu *device, gpu_rows gates, gpu_rows values, int32_t width, row_kind rows,
                  op_gate gate, bool one_gate) {
    gpu_kernel_spec spec = {"gate", GPU_ROW_THREADS, 3, 1 << 2};
    gpu_gating job = {gpu_gate_of(gate), false,           gates.view,
                      values.view,       (uint32_t)width, !one_gate};
    gpu_range source = gpu_unless_same(device, gates, values, &job.same);
    GPU_ADD_LAUNCH(device, spec, gpu_by_columns(width, rows), job, source, values.range);
}

void gpu_add_copy(gpu *device, gpu_rows input, gpu_rows output, gpu_copy copy, int32_t heads,
                  row_kind rows) {
    gpu_kernel_spec spec = {"copy", GPU_ROW_THREADS, 3, 1 << 2};
    gpu_launch launch = gpu_by_columns((int32_t)copy.width, rows);
    launch.z = (uint32_t)heads;
    copy.input = input.view;
    copy.output = output.view;
    GPU_ADD_LAUNCH(device, spec, launch, copy, input.range, output.range);
}

/* PERMUTE or ADD. */
static void add_columns(gpu *device, const op *source) {
    bool permutes = source->kind == OP_PERMUTE;
    gpu_kernel_spec spec = {permutes ? "permute" : "add", GPU_ROW_THREADS, 4, 1 << 3};
    gpu_rows input = gpu_rows_at(device, source->input);
    gpu_rows output = gpu_rows_at(device, source->output);
    gpu_rows second = source->extra.width ? gpu_rows_at(device, source->extra)
                                          : gpu_rows_in(device, ROOM_ZEROS, 1);
    gpu_columns job = {input.view, output.view, second.view, (uint32_t)source->output.width,
                       (uint32_t)source->extra.width};
    if (permutes)
        second.range = gpu_upload(device, source->order, job.width);
    gpu_launch launch = gpu_by_columns(source->output.width, gpu_rows_of(device, source->output));
    GPU_ADD_LAUNCH(device, spec, launch, job, second.range, input.range, output.range);
}

static void add_embed(gpu *device, const op *source) {
    gpu_matrix table = gpu_weights_load(device, &(matmul_part){source->embed.table}, 1, 1);
    gpu_rows output = gpu_rows_at(device, source->output);
    for (const gpu_sheet *sheet = table.sheets; sheet < table.sheets + table.count; sheet++) {
        gpu_kernel_spec spec = {"embed", SMALL_THREADS, 4, 1 << 3};
        gpu_embed job = {output.view,
                         (uint32_t)sheet->first_row,
                         (uint32_t)sheet->rows,
                         (uint32_t)sheet->columns,
                         gpu_weights_constants(sheet->format, &spec),
                         gpu_scale_of(source->embed.scale)};
        uint32_t span = SMALL_THREADS * (uint32_t)gpu_unit_columns(sheet->format);
        gpu_launch launch = {DIV_UP(job.columns, span), 1, BY_ROWS, ROWS_TOKENS};
        GPU_ADD_LAUNCH(device, spec, launch, job, sheet->codes, sheet->terms, output.range);
    }
}

static void add_sample(gpu *device, const op *source) {
    gpu_kernel_spec spec = {"sample", GPU_ROW_THREADS, 4, 7 << 1};
    gpu_rows logits = gpu_rows_at(device, source->input);
    gpu_sample job = {logits.view, (uint32_t)source->input.width, source->soft_cap};
    gpu_launch launch = {1, 1, BY_ROWS, ROWS_LOGITS};
    GPU_ADD_LAUNCH(device, spec, launch, job, logits.range, device->rooms[ROOM_ADJUSTED],
                   device->rooms[ROOM_RESULTS]);
}

static void add_op(gpu *device, const stage *fused) {
    const op *source = fused->source;
    gpu_rows input = gpu_rows_at(device, source->input);
    gpu_rows output = gpu_rows_at(device, source->output);
    row_kind rows = gpu_rows_of(device, source->output);
    int32_t width = source->output.width;
    op_norm norm = source->norm;
    switch (source->kind) {
    case OP_EMBED:
        if (!source->embed.stays_mapped)
            add_embed(device, source);
        break;
    case OP_NORM:
        norm.scale = norm.adds ? norm.scale : 1;
        gpu_add_norm(device, input, output, width, rows, norm);
        break;
    case OP_MATMUL:
        gpu_add_matmul(device, source);
        break;
    case OP_ROPE:
    case OP_KV_WRITE:
    case OP_ATTEND:
        gpu_add_attention(device, fused);
        break;
    case OP_GATHER:
        gpu_add_copy(device, input, output,
                     (gpu_copy){.width = (uint32_t)width, .gathers = 1 + source->recalls}, 1, rows);
        break;
    case OP_SAMPLE:
        add_sample(device, source);
        break;
    case OP_GATE:
        gpu_add_gate(device, gpu_rows_at(device, source->extra), output, width, rows, source->gate,
                     source->extra.width == 1);
        break;
    case OP_HEADS:
        gpu_add_heads(device, source);
        break;
    case OP_EXPERTS:
        gpu_add_experts(device, source);
        break;
    case OP_DELTA_NET:
        gpu_add_delta_net(device, source);
        break;
    case OP_PERMUTE:
    case OP_ADD:
        add_columns(device, source);
        break;
    case OP_LORA:
        gpu_add_lora(device, source);
        break;
    case OP_SUPPLY:
        gpu_add_supply(device, source);
        break;
    case OP_LAYER_NORM:
    case OP_ACTIVATE:
        gpu_add_mapping(device, source);
        break;
    case OP_MERGE:
        gpu_add_merge(device, source);
        break;
    case OP_INPUT:  /* is a write */
    case OP_OUTPUT: /* these are reads */
    case OP_EXPORT:
    case OP_NEARBY:
    case OP_KIND_COUNT:
        break;
    }
}

/* ---- The whole ------------------------------------------------------------------------------- */

static void take_host_memory(gpu *device) {
    size_t tokens = (size_t)device->limits.tokens, logits = (size_t)device->limits.logits;
    size_t vocab = (size_t)device->vocab_size, reads = 0, stride = 0, scratch = 0;
    device->port_rows = gpu_array(device, device->code->op_count, sizeof *device->port_rows);
    for (size_t i = 0; i < device->code->op_count; i++) {
        const op *source = &device->code->ops[i];
        reads += source->kind == OP_EXPORT   ? tokens
                 : source->kind == OP_SAMPLE ? logits + 1
                                             : source->kind == OP_OUTPUT;
        if (op_is_port(source) && device->port_rows) {
            view part = op_port_view(source);
            device->port_rows[i] = gpu_array(device, (size_t)gpu_most_rows(device, part),
                                             gpu_rows_at(device, part).view.stride * sizeof(float));
        }
        if (source->kind == OP_EMBED && source->embed.stays_mapped) {
            stride = MAX(stride, gpu_stride(source->output.width));
            scratch = MAX(scratch, weight_scratch_bytes(source->embed.table));
        }
    }
    device->step = gpu_array(device, (size_t)device->room_bytes[ROOM_STEP], 1);
    device->results = gpu_array(device, logits, sizeof *device->results);
    device->reads = gpu_array(device, reads, sizeof *device->reads);
    device->looked_up = gpu_array(device, tokens * stride, sizeof *device->looked_up);
    device->table_scratch = gpu_array(device, scratch, 1);
    device->token_marks = gpu_array(device, vocab, sizeof *device->token_marks);
    device->on_host = gpu_array(device, logits, sizeof *device->on_host);
    device->host_logits = gpu_array(device, vocab, sizeof *device->host_logits);
    device->sampling_room = gpu_array(device, vocab, SAMPLING_ROOM_BYTES);
}

void gpu_prepare(gpu *device) {
    take_host_memory(device);
    for (gpu_room room = 0; room < ROOM_COUNT; room++)
        device->rooms[room] = gpu_allocate(device, device->room_bytes[room]);
    for (int32_t i = 0; i < device->holder_count; i++)
        device->holders[i].range = gpu_allocate(device, device->holders[i].bytes);
    gpu_caches_take(device);
    gpu_states_take(device);
    for (size_t i = 0; gpu_ok(device->driver) && i < device->code->op_count; i++) {
        device->present_op = i;
        if (!device->stages[i].absorbed)
            add_op(device, &device->stages[i]);
    }
}
