/* Prints a line for each op of a checkpoint: its kind, and the options, forms and fusions that send
 * a back end down another path.
 *
 *     ops_driver MODEL */
#include "backend/gpu/stages.h"
#include "base/memory.h"
#include "models/model.h"

#include <stdio.h>

#define SHOW(value) printf("; %s: %d", #value, (int)(value))

static void show_attend(const op_attend *attend, const program_kv_cache *cache, int32_t width) {
    SHOW(attend->sliding_window > 0);
    SHOW(attend->chunked);
    SHOW(attend->sinks != NULL);
    SHOW(attend->growth != 0);
    SHOW(attend->lead);
    SHOW(attend->mask);
    SHOW(cache->key_size);
    SHOW(cache->value_size);
    SHOW(cache->values_in_keys);
    SHOW(width / cache->key_size / cache->heads);
}

static void show_experts(const op_experts *experts) {
    const op_router *router = &experts->router;
    SHOW(router->sigmoid);
    SHOW(router->normalizes);
    SHOW(router->bias != NULL);
    SHOW(router->scales != NULL);
    SHOW(router->groups > 1);
    SHOW(router->shared);
    SHOW(experts->parts[0].bias != NULL);
    SHOW(experts->gate.kind);
    SHOW(experts->weighs_input);
    SHOW(experts->adds);
}

static void show_options(const program *code, const op *source) {
    switch (source->kind) {
    case OP_EMBED:
        SHOW(source->embed.scale != 0);
        SHOW(source->embed.stays_mapped);
        break;
    case OP_NORM:
        SHOW(source->norm.gain != NULL);
        SHOW(source->norm.slice < source->input.width);
        SHOW(source->norm.adds);
        SHOW(source->norm.scale != 0);
        break;
    case OP_MATMUL:
        SHOW(source->matmul.part_count);
        SHOW(source->matmul.parts[0].bias != NULL);
        SHOW(source->matmul.epilogue);
        SHOW(source->matmul.gate.kind);
        break;
    case OP_ROPE:
        SHOW(2 * source->rope.pairs < source->rope.head_size);
        SHOW(source->rope.scale != 1);
        SHOW(source->rope.axes != NULL);
        break;
    case OP_ATTEND:
        show_attend(&source->attend, &code->caches[source->attend.cache], source->input.width);
        break;
    case OP_SAMPLE:
        SHOW(source->soft_cap != 0);
        break;
    case OP_GATE:
        SHOW(source->gate.kind);
        SHOW(source->extra.width == 1);
        break;
    case OP_HEADS:
        SHOW(source->heads.kept > 0);
        break;
    case OP_EXPERTS:
        show_experts(&source->experts);
        break;
    case OP_ADD:
        SHOW(source->extra.width);
        break;
    case OP_LORA:
        SHOW(source->input.width > 0);
        break;
    case OP_SUPPLY:
        SHOW(source->supply.adds);
        break;
    case OP_ACTIVATE:
        SHOW(source->activate.kind);
        break;
    case OP_MERGE:
        SHOW(source->merge.averages);
        break;
    case OP_NEARBY:
        SHOW(source->nearby.head_size > 0);
        break;
    case OP_LAYER_NORM:
    case OP_PERMUTE:
    case OP_KV_WRITE:
    case OP_GATHER:
    case OP_EXPORT:
    case OP_DELTA_NET:
    case OP_INPUT:
    case OP_OUTPUT:
    case OP_KIND_COUNT:
        break;
    }
}

static void show_stage(const program *code, const stage *fused) {
    const op *source = fused->source;
    printf("%s", op_name(source->kind));
    show_options(code, source);
    SHOW(source->input.buffer == source->output.buffer);
    SHOW(fused->absorbed);
    SHOW(fused->write != NULL);
    SHOW(fused->rope != NULL);
    SHOW(fused->query_norm != NULL);
    SHOW(fused->key_norm != NULL);
    const weight *matrices[MATMUL_MAX_PARTS];
    for (int32_t i = op_weights(source, matrices); i--;) {
        printf("\n%s", op_name(source->kind));
        SHOW(matrices[i]->format.type);
        SHOW(matrices[i]->columns % 16 != 0);
    }
    putchar('\n');
}

static bool reaches_all(const program *code, const op *source) {
    return code && source;
}

static bool show_program(const program *code, ingle_error *error) {
    stage *stages = mem_array(code->op_count, sizeof *stages);
    if (!stages)
        return error_memory(error);
    bool ok = stages_fuse(code, (stage_rules){"any", reaches_all}, stages, error);
    for (size_t i = 0; ok && i < code->op_count; i++)
        show_stage(code, &stages[i]);
    free(stages);
    return ok;
}

int main(int count, char **words) {
    if (count != 2) {
        fputs("usage: ops_driver MODEL\n", stderr);
        return 2;
    }
    ingle_error error;
    model_network *network = model_open(words[1], &(model_options){0}, &error);
    bool ok = network && show_program(&network->code, &error);
    model_close(network);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return !ok;
}
