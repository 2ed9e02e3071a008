/* Times decoding at a depth that would take too long to reach by prefill, and prints JSON.
 *
 *     depth MODEL THREADS DEPTH auto|int8
 *
 * It drives the CPU back end without the engine. One real chunk of prompt fills the first pages of
 * the cache, and the others get copies of those. */
#include "backend/cpu/cpu.h"
#include "base/memory.h"
#include "base/system.h"
#include "models/model.h"

#include <inttypes.h>
#include <stdio.h>

enum { CHUNK_TOKENS = 512, DECODE_TOKENS = 16, MAX_DEPTH = 1 << 20 };

static int32_t pages[MAX_DEPTH / CHUNK_SLOTS + 2];

static bool run_step(backend *device, int32_t position, int32_t count, ingle_error *error) {
    int32_t tokens[CHUNK_TOKENS];
    for (int32_t i = 0; i < count; i++)
        tokens[i] = i;
    step_sequence sequence = {0, count, position, pages};
    step_output output = {.row = count - 1,
                          .sampling = &(ingle_sampling){.top_p = 1, .repetition_penalty = 1}};
    return backend_run(device, &(step){count, tokens, 1, &sequence, 1, 1, &output}, error);
}

static bool measure(backend *device, const model_network *network, int32_t depth,
                    ingle_error *error) {
    int32_t context = depth + DECODE_TOKENS;
    step_limits limits = {CHUNK_TOKENS, 1, 1, context, CHUNK_SLOTS, DIV_UP(context, CHUNK_SLOTS)};
    for (int32_t i = 0; i < limits.pages; i++)
        pages[i] = i;
    if (!device->type->compile(device, &network->code, &limits, error) ||
        !run_step(device, 0, CHUNK_TOKENS, error))
        return false;
    const cpu *inside = (const cpu *)device;
    size_t filled = CHUNK_TOKENS / CHUNK_SLOTS * inside->block_bytes[0];
    for (size_t at = filled; at < inside->pool_bytes[0]; at += filled)
        memcpy(inside->pools[0] + at, inside->pools[0], MIN(filled, inside->pool_bytes[0] - at));
    double start = system_seconds();
    for (int32_t position = depth; position < context; position++)
        if (!run_step(device, position, 1, error))
            return false;
    printf("{\"decode_tps\": %.4f, \"weight_bytes\": %" PRIu64 ", \"cache_bytes_per_token\": %zu, "
           "\"peak_rss_bytes\": %" PRIu64 "}\n",
           DECODE_TOKENS / (system_seconds() - start), network->info.weight_bytes,
           inside->block_bytes[0] / CHUNK_SLOTS, system_peak_rss_bytes());
    return true;
}

int main(int count, char **words) {
    long depth = count == 5 ? strtol(words[3], NULL, 10) : 0;
    if (depth < CHUNK_TOKENS || depth > MAX_DEPTH) {
        fprintf(stderr, "usage: depth MODEL THREADS DEPTH auto|int8, with DEPTH from %d to %d\n",
                CHUNK_TOKENS, MAX_DEPTH);
        return 2;
    }
    ingle_error error;
    backend_options options = {(int32_t)strtol(words[2], NULL, 10), strcmp(words[4], "int8") == 0};
    model_network *network = model_open(words[1], &(model_options){0}, &error);
    backend *device = network ? backend_open("cpu", &options, &error) : NULL;
    bool ok = device && measure(device, network, (int32_t)depth, &error);
    backend_close(device);
    model_close(network);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return !ok;
}
