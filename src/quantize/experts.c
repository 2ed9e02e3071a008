/* Each expert is quantized on the tokens that are routed to it, weighed as the router weighs them.
 * One that has few also gets other tokens, lightly, since other text will send it such tokens. */
#include "quantize/rounder.h"

#include "backend/routing.h"
#include "base/memory.h"

enum { LEAST_TOKENS = 512 };
static const float STAND_IN_SHARE = 0.25f; /* of the mean weight of a routed token */

typedef struct routes {
    expert_pick *picks; /* [token][pick] */
    size_t tokens, picks_a_token;
    float mean_weight;
} routes;

/* One expert's tokens. */
typedef struct expert_sample {
    size_t count;
    float *weights;
    float *inputs; /* [token][hidden] */
} expert_sample;

static bool route(const rounding_task *task, routes *self) {
    const op_router *router = &task->action->experts.router;
    *self = (routes){NULL, task->order.inputs->text->token_count, (size_t)router_picks(router)};
    if (!(self->picks = mem_array(self->tokens * self->picks_a_token, sizeof *self->picks)))
        return false;
    double total = 0;
    for (size_t token = 0; token < self->tokens; token++) {
        expert_pick *picks = self->picks + token * self->picks_a_token;
        routing_choose(router, stream_row(task->order.inputs, task->action->extra, token), picks);
        for (int32_t i = 0; i < router->chosen; i++)
            total += picks[i].weight;
    }
    self->mean_weight = (float)(total / (double)self->tokens / router->chosen);
    return true;
}

static const expert_pick *find_pick(const routes *self, size_t token, int32_t expert) {
    const expert_pick *picks = self->picks + token * self->picks_a_token;
    for (size_t i = 0; i < self->picks_a_token; i++)
        if (picks[i].expert == expert)
            return &picks[i];
    return NULL;
}

static bool gather(const rounding_task *task, const routes *all, int32_t expert,
                   expert_sample *sample) {
    size_t routed = 0, width = (size_t)task->action->input.width;
    for (size_t token = 0; token < all->tokens; token++)
        routed += find_pick(all, token, expert) != NULL;
    size_t count = MAX(routed, MIN(all->tokens, LEAST_TOKENS));
    *sample = (expert_sample){0, mem_array(count, sizeof(float)),
                              mem_array(count * width, sizeof(float))};
    if (!sample->weights || !sample->inputs)
        return false;
    for (size_t token = 0, owed = 0; token < all->tokens; token++) {
        const expert_pick *pick = find_pick(all, token, expert);
        if (!pick) { /* takes count - routed of the others, evenly spaced */
            owed += count - routed;
            if (owed < all->tokens - routed)
                continue;
            owed -= all->tokens - routed;
        }
        sample->weights[sample->count] = pick ? pick->weight : STAND_IN_SHARE * all->mean_weight;
        memcpy(sample->inputs + sample->count++ * width,
               stream_row(task->order.inputs, task->action->input, token), width * sizeof(float));
    }
    return true;
}

static void weigh(const expert_sample *sample, float *rows, size_t width, bool undo) {
    for (size_t token = 0; token < sample->count; token++) {
        float share = MAX(sample->weights[token], 1e-6f), factor = undo ? 1 / share : share;
        for (size_t i = 0; i < width; i++)
            rows[token * width + i] *= factor;
    }
}

/* An expert's gate or up projection of its tokens, with the rounded weights (free). */
static float *project(const rounding_task *task, expert_part part, int32_t expert,
                      const expert_sample *sample, size_t inner) {
    matmul_part from = task->result->action.experts.parts[part];
    size_t width = (size_t)from.matrix->columns, first = (size_t)expert * inner;
    float *rows = mem_array(inner * width, sizeof *rows);
    void *scratch = mem_array(weight_scratch_bytes(from.matrix), 1);
    float *results = rows && scratch ? mem_array(sample->count * inner, sizeof *results) : NULL;
    for (size_t i = 0; results && i < inner; i++)
        weight_read_floats(from.matrix, (int32_t)(first + i), scratch, rows + i * width);
    for (size_t token = 0; results && from.bias && token < sample->count; token++)
        memcpy(results + token * inner, from.bias + first, inner * sizeof *results);
    if (results)
        algebra_add(&task->owner->tools,
                    (gemm){results, inner, by_rows(sample->inputs, width), transposed(rows, width),
                           sample->count, inner, width, 1});
    free(rows);
    free(scratch);
    return results;
}

/* Rounds the parts from `first` to `last`, which have the same inputs. */
static bool round_parts(const rounding_task *task, int32_t expert, expert_part first,
                        expert_part last, input_sample sample, ingle_error *error) {
    const op_experts *experts = &task->action->experts;
    int32_t rows = experts->parts[first].matrix->rows / router_experts(&experts->router);
    if (!rounder_wants(task, first, expert * rows) && !rounder_wants(task, last, expert * rows))
        return true;
    feedback inputs = {0};
    bool ok = task->owner->plain || feedback_measure(&inputs, &task->owner->tools, sample, error);
    for (expert_part part = first; ok && part <= last; part++)
        ok = rounder_round(task, part, expert * rows, rows, &inputs, error);
    feedback_free(&inputs);
    return ok;
}

static bool round_down(const rounding_task *task, int32_t expert, const expert_sample *sample,
                       ingle_error *error) {
    const op_experts *experts = &task->action->experts;
    size_t inner = (size_t)experts->parts[EXPERT_DOWN].matrix->columns;
    if (!experts->weighs_input)
        weigh(sample, sample->inputs, (size_t)task->action->input.width, true);
    float *gates = project(task, EXPERT_GATE, expert, sample, inner);
    float *values = project(task, EXPERT_UP, expert, sample, inner);
    bool ok = (gates && values) || error_memory(error);
    if (ok)
        task->owner->tools.kernels->gate(experts->gate, gates, values,
                                         (int32_t)(sample->count * inner), values);
    if (ok && !experts->weighs_input)
        weigh(sample, values, inner, false);
    ok = ok && round_parts(task, expert, EXPERT_DOWN, EXPERT_DOWN,
                           (input_sample){values, NULL, inner, sample->count, inner}, error);
    free(gates);
    free(values);
    return ok;
}

static bool round_expert(const rounding_task *task, const routes *all, int32_t expert,
                         ingle_error *error) {
    size_t width = (size_t)task->action->input.width;
    expert_sample sample;
    bool ok = gather(task, all, expert, &sample) || error_memory(error);
    if (ok)
        weigh(&sample, sample.inputs, width, false);
    ok = ok &&
         round_parts(task, expert, EXPERT_GATE, EXPERT_UP,
                     (input_sample){sample.inputs, NULL, width, sample.count, width}, error) &&
         (!rounder_wants(task, EXPERT_DOWN, expert * task->action->output.width) ||
          round_down(task, expert, &sample, error));
    free(sample.weights);
    free(sample.inputs);
    return ok;
}

bool rounder_round_experts(const rounding_task *task, ingle_error *error) {
    routes all;
    bool ok = route(task, &all) || error_memory(error);
    for (int32_t expert = 0; ok && expert < router_experts(&task->action->experts.router); expert++)
        ok = round_expert(task, &all, expert, error);
    free(all.picks);
    return ok;
}
