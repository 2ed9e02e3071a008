#include "backend/routing.h"

#include "base/error.h"
#include "base/memory.h"

#include <math.h>
#include <strings.h>

float routing_sigmoid(float score) {
    return 1 / (1 + expf(-score));
}

static void share_out(const op_router *router, const float *scores, float *shares) {
    float highest = -INFINITY, total = 0;
    for (int32_t i = 0; i < router->count; i++)
        highest = MAX(highest, scores[i]);
    for (int32_t i = 0; i < router->count; i++) {
        shares[i] = router->sigmoid ? routing_sigmoid(scores[i]) : expf(scores[i] - highest);
        total += shares[i];
    }
    for (int32_t i = 0; !router->sigmoid && i < router->count; i++)
        shares[i] /= total;
}

/* Takes the first of the highest that are not yet taken. */
static int32_t take_best(const float *ranks, int32_t count, bool *taken) {
    int32_t best = 0;
    while (best + 1 < count && taken[best])
        best++;
    for (int32_t i = best + 1; i < count; i++)
        if (!taken[i] && ranks[i] > ranks[best])
            best = i;
    taken[best] = true;
    return best;
}

/* Marks the experts of all but the best groups as taken. */
static void close_groups(const op_router *router, const float *ranks, bool *taken) {
    float sums[ROUTER_MAX_GROUPS] = {0};
    bool kept[ROUTER_MAX_GROUPS] = {0};
    int32_t size = router->count / router->groups;
    for (int32_t first = 0; first < router->count; first += size)
        for (int i = 0; i < 2; i++)
            sums[first / size] += ranks[first + take_best(ranks + first, size, taken + first)];
    for (int32_t i = 0; i < router->kept_groups; i++)
        take_best(sums, router->groups, kept);
    for (int32_t i = 0; i < router->count; i++)
        taken[i] = !kept[i / size];
}

void routing_choose(const op_router *router, const float *scores, expert_pick *picks) {
    float shares[ROUTER_MAX_EXPERTS] = {0}, ranks[ROUTER_MAX_EXPERTS] = {0}, total = 0;
    bool taken[ROUTER_MAX_EXPERTS] = {0};
    share_out(router, scores, shares);
    for (int32_t i = 0; i < router->count; i++)
        ranks[i] = router->bias ? shares[i] + router->bias[i] : scores[i];
    if (router->groups > 1)
        close_groups(router, ranks, taken);
    for (expert_pick *pick = picks; pick < picks + router->chosen; pick++) {
        pick->expert = take_best(ranks, router->count, taken);
        total += pick->weight = shares[pick->expert];
    }
    for (expert_pick *pick = picks; pick < picks + router->chosen; pick++) {
        if (router->normalizes)
            pick->weight /= total + 1e-20f;
        if (router->scales)
            pick->weight *= router->scales[pick->expert];
    }
    if (router->shared)
        picks[router->chosen] = (expert_pick){
            router->count,
            router->shared == SHARED_GATED ? routing_sigmoid(scores[router->count]) : 1};
}

bool routing_simulate(program *code, const char *name, ingle_error *error) {
    if (!name || strcasecmp(name, "model") == 0)
        return true;
    bool is_even = strcasecmp(name, "even") == 0;
    if (!is_even && strcasecmp(name, "sticky") != 0)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "there is no routing \"%.64s\"; choose model, even or sticky", name);
    for (op *source = code->ops; source < code->ops + code->op_count; source++) {
        if (source->kind != OP_EXPERTS)
            continue;
        op_router *router = &source->experts.router;
        router->simulated = is_even ? ROUTING_EVEN : ROUTING_STICKY;
        router->bias = NULL; /* which, like groups, would overrule the scores */
        router->groups = router->kept_groups = 0;
    }
    return true;
}

uint32_t routing_ticks(const step *batch) {
    int32_t longest = 0;
    for (int32_t i = 0; !batch->part && i < batch->sequence_count; i++)
        longest = MAX(longest, batch->sequences[i].row_count);
    return (uint32_t)longest;
}
