/* Each struct of an op is written out again here, field by field, so this file does not compile
 * until a new field has been given a place. It is an OPTION unless every back end reads it. */
#include "backend/features.h"

#include <string.h>

#pragma GCC diagnostic error "-Wmissing-field-initializers"

typedef struct survey {
    const char *listed;
    const char *lacked; /* NULL until something is not listed */
} survey;

static void need(survey *self, bool is_used, const char *name) {
    size_t length = strlen(name);
    if (!is_used)
        return;
    for (const char *at = self->listed; (at = strstr(at, name)); at++)
        if ((at == self->listed || at[-1] == ' ') && strchr(" ,", at[length]))
            return;
    self->lacked = name;
}

/* A field of `it` that a back end must list before it may be anything but zero. */
#define OPTION(field) (need(self, it.field != 0, #field), it.field)
/* Likewise for each value of an enum. */
#define CHOICE(field, name_of) (need(self, true, name_of(it.field)), it.field)
#define NAME(value) \
    case value:     \
        return #value

static const char *gate_name(gate_kind kind) {
    switch (kind) {
        NAME(GATE_SILU);
        NAME(GATE_GELU);
        NAME(GATE_SIGMOID);
        NAME(GATE_CLAMPED);
    }
    return "an unknown gate";
}

static const char *epilogue_name(matmul_epilogue epilogue) {
    switch (epilogue) {
        NAME(MATMUL_STORE);
        NAME(MATMUL_ADD);
        NAME(MATMUL_SWIGLU);
    }
    return "an unknown epilogue";
}

static const char *shared_name(shared_expert shared) {
    switch (shared) {
        NAME(SHARED_NONE);
        NAME(SHARED_PLAIN);
        NAME(SHARED_GATED);
    }
    return "an unknown shared expert";
}

static const char *mask_name(attend_mask mask) {
    switch (mask) {
        NAME(MASK_CAUSAL);
    case MASK_AFTER_SPAN:
    case MASK_THROUGH_SPAN: /* only step_reach_of tells them apart */
        NAME(MASK_CAUSAL_AND_SPAN);
        NAME(MASK_SPAN);
        NAME(MASK_SEQUENCE);
    }
    return "an unknown mask";
}

static const char *activation_name(activation_kind kind) {
    switch (kind) {
        NAME(ACTIVATION_SILU);
        NAME(ACTIVATION_QUICK_GELU);
        NAME(ACTIVATION_GELU_TANH);
        NAME(ACTIVATION_GELU_ERF);
        NAME(ACTIVATION_CLAMP);
        NAME(ACTIVATION_AFFINE);
    }
    return "an unknown activation";
}

static op_activate survey_activate(survey *self, op_activate it) {
    return (op_activate){CHOICE(kind, activation_name), it.low, it.high, it.gain, it.bias};
}

static op_layer_norm survey_layer_norm(op_layer_norm it) {
    return (op_layer_norm){it.gain, it.bias, it.epsilon};
}

static op_supply survey_supply(survey *self, op_supply it) {
    return (op_supply){it.column, OPTION(adds)};
}

static op_merge survey_merge(survey *self, op_merge it) {
    return (op_merge){it.rows, OPTION(averages)};
}

static op_gate survey_gate(survey *self, op_gate it) {
    return (op_gate){CHOICE(kind, gate_name), it.sharpness, it.limit};
}

static op_embed survey_embed(survey *self, op_embed it) {
    return (op_embed){it.table, OPTION(scale), OPTION(stays_mapped)};
}

static op_norm survey_norm(survey *self, op_norm it) {
    return (op_norm){it.gain, it.slice, it.epsilon, OPTION(adds), OPTION(scale)};
}

static matmul_part survey_part(survey *self, matmul_part it) {
    return (matmul_part){it.matrix, OPTION(bias)};
}

static op_matmul survey_matmul(survey *self, op_matmul it) {
    for (int32_t i = 0; i < it.part_count; i++)
        survey_part(self, it.parts[i]);
    return (op_matmul){{it.parts[0]},
                       it.part_count,
                       CHOICE(epilogue, epilogue_name),
                       it.epilogue == MATMUL_SWIGLU ? survey_gate(self, it.gate) : it.gate};
}

static op_heads survey_heads(survey *self, op_heads it) {
    return (op_heads){it.matrix, it.heads, OPTION(kept)};
}

static op_router survey_router(survey *self, op_router it) {
    need(self, it.bias != NULL, "router.bias");
    return (op_router){it.count,           it.chosen,      OPTION(sigmoid),
                       OPTION(normalizes), it.bias,        OPTION(scales),
                       OPTION(groups),     it.kept_groups, CHOICE(shared, shared_name),
                       OPTION(simulated)};
}

static op_lora survey_lora(op_lora it) {
    return (op_lora){it.pieces, it.terms, it.piece_count, it.adapter_count, it.max_rank};
}

static op_experts survey_experts(survey *self, op_experts it) {
    need(self, it.adapters.piece_count, "adapters");
    for (int32_t i = 0; i < EXPERT_PARTS; i++)
        survey_part(self, it.parts[i]);
    return (op_experts){survey_router(self, it.router), {it.parts[0]}, survey_gate(self, it.gate),
                        OPTION(weighs_input),           OPTION(adds),  survey_lora(it.adapters)};
}

static op_rope survey_rope(survey *self, op_rope it) {
    return (op_rope){it.frequencies, it.pairs, it.head_size, it.scale, OPTION(axes)};
}

static program_kv_cache survey_cache(survey *self, program_kv_cache it) {
    return (program_kv_cache){it.heads, it.key_size, it.value_size, OPTION(sliding_window),
                              OPTION(values_in_keys)};
}

static op_attend survey_attend(survey *self, op_attend it) {
    need(self, it.mask != MASK_CAUSAL, mask_name(it.mask));
    return (op_attend){it.cache,
                       OPTION(sliding_window),
                       it.scale,
                       OPTION(chunked),
                       OPTION(sinks),
                       OPTION(growth),
                       it.period,
                       it.lead,
                       it.mask,
                       OPTION(radius),
                       OPTION(distance_bias),
                       it.farthest};
}

static program_state survey_state(program_state it) {
    return (program_state){it.key_heads, it.value_heads, it.key_size, it.value_size, it.taps};
}

static op_delta_net survey_delta_net(op_delta_net it) {
    return (op_delta_net){it.state, it.filters, it.rates, it.rate_biases, it.gain, it.epsilon};
}

static op_nearby survey_nearby(survey *self, op_nearby it) {
    return (op_nearby){it.terms, it.rows, OPTION(head_size), it.soft_cap};
}

static op_port survey_port(op_port it) {
    return (op_port){{it.name[0]}};
}

static op survey_op(survey *self, const program *code, op it) {
    switch (it.kind) {
    case OP_EMBED:
        survey_embed(self, it.embed);
        break;
    case OP_NORM:
        survey_norm(self, it.norm);
        break;
    case OP_MATMUL:
        survey_matmul(self, it.matmul);
        break;
    case OP_ROPE:
        survey_rope(self, it.rope);
        break;
    case OP_KV_WRITE:
        survey_cache(self, code->caches[it.cache]);
        break;
    case OP_ATTEND:
        survey_cache(self, code->caches[it.attend.cache]);
        survey_attend(self, it.attend);
        break;
    case OP_SAMPLE:
        (void)OPTION(soft_cap);
        break;
    case OP_GATE:
        survey_gate(self, it.gate);
        break;
    case OP_HEADS:
        survey_heads(self, it.heads);
        break;
    case OP_EXPERTS:
        survey_experts(self, it.experts);
        break;
    case OP_DELTA_NET:
        survey_state(code->states[it.delta_net.state]);
        survey_delta_net(it.delta_net);
        break;
    case OP_LORA:
        survey_lora(it.lora);
        break;
    case OP_SUPPLY:
        survey_supply(self, it.supply);
        break;
    case OP_LAYER_NORM:
        survey_layer_norm(it.layer_norm);
        break;
    case OP_ACTIVATE:
        survey_activate(self, it.activate);
        break;
    case OP_MERGE:
        survey_merge(self, it.merge);
        break;
    case OP_NEARBY:
        survey_nearby(self, it.nearby);
        break;
    case OP_INPUT:
    case OP_OUTPUT:
        survey_port(it.port);
        break;
    case OP_GATHER:
        need(self, it.recalls, "recalls");
        break;
    case OP_EXPORT:
    case OP_PERMUTE:
    case OP_ADD:
    case OP_KIND_COUNT:
        break;
    }
    return (op){it.kind, it.input, it.output, {it.embed}, it.extra, it.layer, it.part};
}

static void survey_weights(survey *self, const backend_features *listed, const op *source) {
    const weight *matrices[MATMUL_MAX_PARTS];
    self->listed = listed->formats ? listed->formats : "";
    for (int32_t i = op_weights(source, matrices); i-- > 0;) {
        weight_format format = matrices[i]->format;
        if ((size_t)format.id >= FORMAT_COUNT)
            self->lacked = "an unknown weight format";
        else
            need(self, !listed->has_every_format, format_name(format));
    }
}

bool features_check(const backend_features *listed, const char *name, const program *code,
                    ingle_error *error) {
    for (const op *source = code->ops; source < code->ops + code->op_count; source++) {
        survey found = {(size_t)source->kind < OP_KIND_COUNT ? listed->ops[source->kind] : NULL,
                        NULL};
        if (found.listed) {
            survey_op(&found, code, *source);
            survey_weights(&found, listed, source);
        }
        if (!found.listed || found.lacked)
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "the %s back end lacks %s%s%s; choose another --device", name,
                             op_name(source->kind), found.lacked ? " with " : "",
                             found.lacked ? found.lacked : "");
    }
    return true;
}
