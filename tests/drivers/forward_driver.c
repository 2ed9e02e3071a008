/* Runs token ids through a checkpoint, straight on a back end.
 *
 *     forward_driver MODEL [NAME=VALUE]... < ids > logits
 *
 * Ids are int32 and logits float32, one row a token. Settings:
 *     device=NAME  quantize=BITS  threads=N  layers=N
 *     mode=NAME    quantize to mxfp4, mxfp8 or nvfp4
 *     chunk=N      tokens of each sequence in a step
 *     mates=N      other sequences that share the steps
 *     lora=PATH    an adapter for every sequence; or several, with commas between
 *     pick=N       the sequence has the Nth of those, or with 0 none, and its mates have the others
 *     int8=1       an 8-bit cache
 *     mapped=1     leave the experts in their files
 *     shuffle=1    scatter the pages
 *     fail=N       make the allocation after the first N fail
 *     prompt=N     after so many tokens, each sequence has one in a step
 *     cut=N,...    run as slices, each on a device of its own, that begin at these ops
 *     split=A,B..  in place of `device`: one back end made of these, which takes the cuts
 *     experts=N    a GPU that can caches so many bytes of experts, beyond the least
 *     show=WHAT    logits; ops, the kind and layer of each; hidden; top, the 8 likeliest as int32
 * id and log-probability; info, as JSON; config, which is info from config.json alone; device, its
 * identity; weights: the name of each matrix on a line, then its rows as MLX stores them; or
 * margins: for each token, about the least change to one score of a router that would give it other
 * experts */
#include "backend/backend.h"
#include "backend/routing.h"
#include "backend/split.h"
#include "base/buffer.h"
#include "base/hash.h"
#include "base/memory.h"
#include "models/model.h"
#include "program/slice.h"
#include "settings.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { PAGE_SIZE_TOKENS = 16, MAX_IDS = 8192, MAX_SEQUENCES = 160, TOP_COUNT = 8 };
enum { MAX_SLICES = 8, MAX_PORTS = 64, MAX_LORAS = 4 };

static size_t read_loras(ingle_lora *loras) {
    static const char *const names[MAX_LORAS] = {"1", "2", "3", "4"};
    char *paths = (char *)text_setting("lora=", NULL);
    size_t count = 0;
    for (; paths && count < MAX_LORAS; count++)
        loras[count] =
            (ingle_lora){text_setting("pick=", NULL) ? names[count] : NULL, strsep(&paths, ",")};
    return count;
}

static void show_info(const ingle_model_info *info) {
    printf("{\"family\": \"%s\", \"format\": \"%s\", \"layers\": %d, \"hidden_size\": %d, "
           "\"heads\": %d, \"kv_heads\": %d, \"head_size\": %d, \"vocab_size\": %d, "
           "\"context\": %d, \"parameters\": %" PRIu64 ", \"weight_bytes\": %" PRIu64 "}\n",
           info->family, info->format, info->layers, info->hidden_size, info->heads, info->kv_heads,
           info->head_size, info->vocab_size, info->trained_context, info->parameters,
           info->weight_bytes);
}

static void show_ops(const program *code) {
    for (const op *action = code->ops; action < code->ops + code->op_count; action++)
        printf("%s %d\n", op_name(action->kind), action->layer);
}

static bool show_matrix(const weight *matrix, ingle_error *error) {
    if (!format_is_quantized(matrix->format))
        return true;
    void *scratch = mem_array(weight_scratch_bytes(matrix), 1);
    if (!scratch)
        return error_memory(error);
    printf("%s\n", matrix->name);
    for (int32_t row = 0; row < matrix->rows; row++) {
        weight_row found = weight_read_row(matrix, row, scratch);
        fwrite(found.values, 1, weight_row_sizes(matrix).values, stdout);
        fwrite(found.scales, 1, weight_row_sizes(matrix).scales, stdout);
        if (found.biases)
            fwrite(found.biases, 1, weight_row_sizes(matrix).scales, stdout);
    }
    free(scratch);
    return true;
}

static bool show_weights(const program *code, ingle_error *error) {
    for (const op *action = code->ops; action < code->ops + code->op_count; action++)
        for (int32_t i = 0; action->kind == OP_MATMUL && i < action->matmul.part_count; i++)
            if (!show_matrix(action->matmul.parts[i].matrix, error))
                return false;
    return true;
}

/* ---- Routers' margins ------------------------------------------------------------------------ */

static void add_score_ports(program *code) {
    for (size_t i = 0, count = code->op_count; i < count; i++) {
        op port = {OP_OUTPUT, code->ops[i].extra};
        snprintf(port.port.name, sizeof port.port.name, "scores %d", (int)i);
        if (code->ops[i].kind == OP_EXPERTS)
            program_add(code, port);
    }
}

static uint64_t hash_choice(const op_router *router, const float *scores) {
    expert_pick picks[ROUTER_MAX_CHOSEN + 1];
    routing_choose(router, scores, picks);
    uint64_t sum = 0;
    for (int32_t i = 0; i < router->chosen; i++)
        sum += hash_add(1, (uint64_t)picks[i].expert);
    return sum;
}

static bool turns(const op_router *router, float *scores, float change) {
    uint64_t choice = hash_choice(router, scores);
    bool turned = false;
    for (int32_t i = 0; i < 2 * router->count; i++) {
        float kept = scores[i / 2];
        scores[i / 2] += i % 2 ? change : -change;
        turned |= hash_choice(router, scores) != choice;
        scores[i / 2] = kept;
    }
    return turned;
}

/* A power of two, up to 1. The step's ports are the routers', in order. */
static float least_margin(const program *code, const step *batch, int32_t output) {
    float margin = 1;
    const step_port *port = batch->ports;
    for (const op *each = code->ops; each < code->ops + code->op_count; each++) {
        if (each->kind != OP_EXPERTS)
            continue;
        program_buffer shape = code->buffers[each->extra.buffer];
        size_t row = (size_t)(shape.rows == ROWS_TOKENS ? batch->outputs[output].row : output);
        float *scores = port++->rows + row * (size_t)shape.width + each->extra.column;
        while (margin > 1e-6f && turns(&each->experts.router, scores, margin))
            margin /= 2;
    }
    return margin;
}

/* ---- Running --------------------------------------------------------------------------------- */

typedef struct trial {
    int32_t ids[MAX_IDS];
    int32_t id_count, chunk, prompt_count, sequence_count, vocab_size, width;
    int32_t pick, lora_count;
    bool wants_hidden, wants_top, wants_margins;
    int32_t pages[MAX_SEQUENCES * MAX_IDS / PAGE_SIZE_TOKENS];
    int32_t pages_each;
    int32_t positions[MAX_SEQUENCES];
    step_sequence sequences[MAX_SEQUENCES];
    uint64_t random;
    float *results; /* [chunk][width] */
    step batch;
    program slices[MAX_SLICES];
    backend *devices[MAX_SLICES];
    int32_t slice_count;
    step_port ports[MAX_PORTS];
} trial;

/* The sequence under test is in the middle. Its mates take random tokens, at a random pace. */
static void fill_step(trial *test) {
    step *batch = &test->batch;
    int32_t subject = test->sequence_count / 2;
    int32_t most = MAX(MIN(test->chunk, test->prompt_count - test->positions[subject]), 1);
    batch->token_count = batch->sequence_count = batch->output_count = 0;
    for (int32_t i = 0; i < test->sequence_count; i++) {
        int32_t position = test->positions[i];
        int32_t pace = i == subject ? most : 1 + random_below(&test->random, most);
        int32_t count = MIN(pace, test->id_count - position);
        if (count)
            batch->sequences[batch->sequence_count++] =
                (step_sequence){batch->token_count,
                                count,
                                position,
                                &test->pages[(size_t)i * test->pages_each],
                                .state = i,
                                .lora = (test->pick + abs(i - subject)) % (test->lora_count + 1)};
        for (int32_t at = 0; at < count; at++) {
            float *result = test->results + (size_t)at * (size_t)test->width;
            if (i == subject)
                batch->outputs[batch->output_count++] = (step_output){
                    .row = batch->token_count,
                    .hidden = test->wants_hidden ? result : NULL,
                    .logits = test->wants_hidden || test->wants_top || test->wants_margins ? NULL
                                                                                           : result,
                    .top_count = test->wants_top ? TOP_COUNT : 0};
            batch->saves[batch->token_count] = at == count - 1 ? i : -1;
            batch->tokens[batch->token_count++] =
                i == subject ? test->ids[position + at]
                             : random_below(&test->random, test->vocab_size);
        }
        test->positions[i] += count;
    }
    batch->logits_count = test->wants_hidden || test->wants_margins ? 0 : batch->output_count;
}

static void deal_pages(trial *test, int32_t count, bool shuffle) {
    for (int32_t i = 0; i < count; i++) {
        int32_t other = shuffle ? random_below(&test->random, i + 1) : i;
        test->pages[i] = test->pages[other];
        test->pages[other] = i;
    }
}

/* Gives a port its rows, unless an earlier slice has. They begin as NaN. */
static bool add_port(trial *test, const program *code, const op *source, int32_t rows,
                     ingle_error *error) {
    step_port *port = test->ports;
    while (port < test->ports + test->batch.port_count &&
           strcmp(port->name, source->port.name) != 0)
        port++;
    if (port == test->ports + MAX_PORTS)
        return error_set(error, INGLE_ERROR_LIMIT, "there are too many ports");
    if (port->rows)
        return true;
    size_t floats = (size_t)rows * (size_t)code->buffers[op_port_view(source).buffer].width;
    *port = (step_port){source->port.name, mem_array(floats, sizeof(float))};
    test->batch.port_count++;
    for (size_t i = 0; port->rows && i < floats; i++)
        port->rows[i] = NAN;
    return port->rows || error_memory(error);
}

static backend *open_device(const char *name, const program *code, const step_limits *limits,
                            ingle_error *error) {
    backend_options options = {.threads = number_setting("threads=", "0"),
                               .int8_cache = number_setting("int8=", "0")};
    backend *device = backend_open(name, &options, error);
    if (!device)
        return NULL;
    device->maps_experts = device->can_map_experts && number_setting("mapped=", "0");
    device->offloads_experts = device->can_offload_experts && text_setting("experts=", NULL);
    backend_needs needs = {0};
    if (device->offloads_experts && device->type->measure(device, code, limits, &needs, NULL))
        device->expert_cache_bytes =
            needs.least_expert_cache_bytes + (uint64_t)number_setting("experts=", "0");
    return device;
}

static bool add_split(trial *test, const program *code, const step_limits *limits,
                      ingle_error *error) {
    char name[64], *cuts = (char *)text_setting("cut=", "");
    split_share shares[SPLIT_MAX_DEVICES];
    int32_t count = 0;
    for (const char *list = text_setting("split=", NULL);
         count < MAX_SLICES && split_next_name(&list, name, sizeof name); count++) {
        size_t first = count ? strtoul(cuts + (*cuts == ','), &cuts, 10) : 0;
        shares[count] = (split_share){open_device(name, code, limits, error), first};
        if (!(test->devices[count] = shares[count].device))
            return false;
    }
    memset((void *)test->devices, 0, sizeof test->devices);
    backend *device = test->devices[test->slice_count++] = split_open(shares, count, error);
    return device && device->type->compile(device, code, limits, error);
}

static bool add_device(trial *test, const program *code, const step_limits *limits,
                       ingle_error *error) {
    for (const op *each = code->ops; each < code->ops + code->op_count; each++)
        if (op_is_port(each) && !add_port(test, code, each, limits->tokens, error))
            return false;
    backend *device = open_device(text_setting("device=", "reference"), code, limits, error);
    if (!device)
        return false;
    test->devices[test->slice_count++] = device;
    return device->type->compile(device, code, limits, error);
}

static bool add_devices(trial *test, const program *code, const step_limits *limits,
                        ingle_error *error) {
    char *cuts = (char *)text_setting("cut=", NULL);
    if (text_setting("split=", NULL))
        return add_split(test, code, limits, error);
    if (!cuts)
        return add_device(test, code, limits, error);
    for (size_t first = 0, end; first < code->op_count; first = end) {
        end = *cuts ? strtoul(cuts + (*cuts == ','), &cuts, 10) : code->op_count;
        if (end <= first || end > code->op_count || test->slice_count == MAX_SLICES)
            return error_set(error, INGLE_ERROR_ARGUMENT, "the cuts are out of range");
        program *slice = &test->slices[test->slice_count];
        if (!program_slice(code, first, end, slice, error) ||
            !add_device(test, slice, limits, error))
            return false;
    }
    return true;
}

static void free_trial(trial *test) {
    for (size_t i = 0; i < MAX_SLICES; i++) {
        backend_close(test->devices[i]);
        program_free(&test->slices[i]);
    }
    for (size_t i = 0; i < MAX_PORTS; i++)
        free(test->ports[i].rows);
    free(test->batch.tokens);
    free(test->batch.saves);
    free(test->batch.outputs);
    free(test->results);
}

static bool run_trial(trial *test, const program *code, ingle_error *error) {
    step_limits limits = {.tokens = test->chunk * test->sequence_count,
                          .sequences = test->sequence_count,
                          .logits = test->chunk,
                          .context = test->id_count,
                          .page_size = PAGE_SIZE_TOKENS,
                          .pages = test->pages_each * test->sequence_count,
                          .state_slots = test->sequence_count};
    deal_pages(test, limits.pages, number_setting("shuffle=", "0"));
    step *batch = &test->batch;
    batch->sequences = test->sequences;
    batch->ports = test->ports;
    batch->tokens = mem_array((size_t)limits.tokens, sizeof *batch->tokens);
    batch->saves = mem_array((size_t)limits.tokens, sizeof *batch->saves);
    batch->outputs = mem_array((size_t)test->chunk, sizeof *batch->outputs);
    test->results = mem_array((size_t)test->chunk * (size_t)test->width, sizeof *test->results);
    bool ok = ((batch->tokens && batch->saves && batch->outputs && test->results) ||
               error_memory(error)) &&
              add_devices(test, code, &limits, error);
    while (ok && test->positions[test->sequence_count / 2] < test->id_count) {
        fill_step(test);
        for (int32_t i = 0; ok && i < test->slice_count; i++)
            ok = backend_run(test->devices[i], batch, error);
        for (int32_t i = 0; test->wants_top && i < batch->output_count; i++)
            memcpy(test->results + (size_t)i * (size_t)test->width, batch->outputs[i].top,
                   TOP_COUNT * sizeof(ingle_token_value));
        for (int32_t i = 0; test->wants_margins && i < batch->output_count; i++)
            test->results[i] = least_margin(code, batch, i);
        fwrite(test->results, sizeof(float) * (size_t)test->width, (size_t)batch->output_count,
               stdout);
    }
    free_trial(test);
    return ok;
}

static bool show_rows(model_network *network, size_t lora_count, const char *show,
                      ingle_error *error) {
    static trial test;
    test.id_count = (int32_t)fread(test.ids, sizeof *test.ids, MAX_IDS, stdin);
    test.pick = number_setting("pick=", "0");
    test.lora_count = text_setting("pick=", NULL) ? (int32_t)lora_count : 0;
    test.chunk = number_setting("chunk=", "64");
    test.prompt_count = number_setting("prompt=", "1000000");
    test.sequence_count = 1 + number_setting("mates=", "0");
    test.pages_each = DIV_UP(test.id_count, PAGE_SIZE_TOKENS);
    test.vocab_size = network->info.vocab_size;
    test.wants_margins = strcmp(show, "margins") == 0;
    test.wants_hidden = strcmp(show, "hidden") == 0;
    test.wants_top = strcmp(show, "top") == 0;
    test.width = test.wants_top       ? 2 * TOP_COUNT
                 : test.wants_margins ? 1
                 : test.wants_hidden  ? network->info.hidden_size
                                      : test.vocab_size;
    bool valid = test.id_count > 0 && test.chunk > 0 && test.chunk <= MAX_IDS &&
                 test.sequence_count > 0 && test.sequence_count <= MAX_SEQUENCES;
    for (int32_t i = 0; i < test.id_count; i++)
        valid &= test.ids[i] >= 0 && test.ids[i] < test.vocab_size;
    if (!valid)
        return error_set(error, INGLE_ERROR_ARGUMENT, "the ids, chunk or mates are out of range");
    if (test.wants_margins)
        add_score_ports(&network->code);
    return program_check(&network->code, error) && run_trial(&test, &network->code, error);
}

static bool show_device(ingle_error *error) {
    backend *device =
        backend_open(text_setting("device=", "reference"), &(backend_options){0}, error);
    bool ok = device && puts(device->identity) >= 0;
    backend_close(device);
    return ok;
}

int main(int count, char **words) {
    if (count < 2) {
        fputs("usage: forward_driver MODEL [NAME=VALUE]...\n", stderr);
        return 2;
    }
    arguments = words + 2;
    const char *show = text_setting("show=", "logits"), *bits = text_setting("quantize=", "0");
    model_options options = {.quantize = text_setting("mode=", strcmp(bits, "0") ? bits : "none"),
                             .config_only = strcmp(show, "config") == 0,
                             .layers = number_setting("layers=", "0")};
    ingle_lora loras[MAX_LORAS];
    options.loras = loras;
    options.lora_count = read_loras(loras);
    mem_fail_after(number_setting("fail=", "-1"));
    ingle_error error;
    model_network *network = model_open(words[1], &options, &error);
    bool ok = network != NULL;
    if (ok && (options.config_only || strcmp(show, "info") == 0))
        show_info(&network->info);
    else if (ok && strcmp(show, "ops") == 0)
        show_ops(&network->code);
    else if (ok && strcmp(show, "weights") == 0)
        ok = show_weights(&network->code, &error);
    else if (ok && strcmp(show, "device") == 0)
        ok = show_device(&error);
    else if (ok)
        ok = show_rows(network, options.lora_count, show, &error);
    model_close(network);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return !ok;
}
