#include "device/self_test.h"

#include "backend/backend.h"
#include "base/hash.h"
#include "base/memory.h"

#include <math.h>
#include <stdio.h>

enum {
    SEQUENCES = 2,
    PAGE_SIZE = 16,
    PAGES_EACH = 20,
    MAX_ROWS = PAGES_EACH * PAGE_SIZE,
    MAX_DRAWS = 6,
    TOP_COUNT = 5,
    TEXT_ROWS = 2, /* before each image */
    IMAGE_ROWS = 23,
    USES_AT_ONCE = 12, /* so that no stage has many kernels to compile */
    SHAPES = 4,        /* of steps, without a suite's second prompt */
};

#define LOGIT_TOLERANCE 0.01f

/* One program. */
typedef struct suite {
    const char *name;
    probe_list *probes; /* NULL for uses of formats */
    int32_t prompt_tokens;
    bool int8_cache;
    bool samples;
    float soft_cap;
    int32_t second_tokens; /* of a further prompt, or 0 */
} suite;

static const suite suites[] = {
    {"matmuls and the sampler", matmul_probes, 70, .samples = true},
    {"attention", attention_probes, 270},
    {"attention over an int8 cache", attention_probes, 70, true, true, 6},
};

/* Each size of step has kernels of its own. */
static const suite uses_suite = {"the formats of weights", NULL, 95, .second_tokens = 26};
_Static_assert((int)USES_AT_ONCE <= (int)MAX_PROBES, "MAX_PROBES is too small");

typedef struct step_shape {
    const char *name;
    int32_t rows[SEQUENCES];
} step_shape;

/* The device's or the reference's. */
typedef struct side {
    backend *device;
    step_output outputs[MAX_ROWS];
    float logits[PROBE_VOCAB]; /* of the second output */
    float *hidden;
} side;

typedef struct comparison {
    const suite *plan;
    const test_scope *scope;
    int32_t *next_part; /* of the scope */
    step_limits limits;
    program code;
    probe chosen[MAX_PROBES];
    view columns[MAX_PROBES]; /* of each chosen probe, in what is exported */
    int32_t count, width;
    int32_t tokens[SEQUENCES][MAX_ROWS], pages[SEQUENCES][PAGES_EACH], lengths[SEQUENCES];
    uint32_t mask[DIV_UP(PROBE_VOCAB, 32)];
    bool merges[MAX_PROBES];
    float features[IMAGE_ROWS * PROBE_SUPPLIED];
    step_row rows[MAX_ROWS];
    side tested, reference;
    double worst_error;
} comparison;

/* ---- Building -------------------------------------------------------------------------------- */

/* Returns the width of what is exported. */
static int32_t build(program *code, const probe *probes, int32_t count, view *columns,
                     bool *merges) {
    view results[MAX_PROBES];
    int32_t width = 0;
    for (int32_t i = 0; i < count; i++) {
        results[i] = probes[i].add(code, &probes[i]);
        width += results[i].width;
    }
    view all = program_add_buffer(code, ROWS_OUTPUTS, width);
    for (int32_t i = 0, column = 0; i < count; column += results[i++].width) {
        columns[i] = view_slice(all, column, results[i].width);
        merges[i] = !code->failed && code->buffers[results[i].buffer].rows == ROWS_OUTPUTS;
        op copy = {OP_ACTIVATE, results[i], columns[i],
                   .activate = {ACTIVATION_CLAMP, -INFINITY, INFINITY}};
        program_add(code, merges[i] ? copy : (op){OP_GATHER, results[i], columns[i]});
    }
    program_add(code, (op){OP_EXPORT, all});
    return width;
}

static bool find_probe(comparison *self, size_t index, probe *found) {
    if (self->plan->probes)
        return self->plan->probes(index, found);
    while (index < USES_AT_ONCE && *self->next_part < SCOPE_PARTS) {
        int32_t part = (*self->next_part)++;
        if (self->scope->has[part]) {
            *found = scope_probe(part);
            return true;
        }
    }
    return false;
}

static bool choose_probes(comparison *self, ingle_error *error) {
    backend *device = self->tested.device;
    ingle_error refusal = {0};
    probe next;
    for (size_t i = 0; find_probe(self, i, &next); i++) {
        if (device->software && !probe_is_light(&next))
            continue;
        program alone = {0};
        step_limits limits = self->limits;
        build(&alone, &next, 1, &(view){0}, &(bool){0});
        limits.state_slots = alone.state_count ? SEQUENCES : 0;
        bool runs = program_check(&alone, &refusal) &&
                    device->type->measure(device, &alone, &limits, &(backend_needs){0}, &refusal);
        program_free(&alone);
        if (runs)
            self->chosen[self->count++] = next;
        else if (refusal.status != INGLE_ERROR_UNSUPPORTED)
            return error_pass(&refusal, error);
    }
    return self->count || self->plan->int8_cache || !self->plan->probes ||
           error_pass(&refusal, error);
}

/* The sequences' pages interleave, backwards. */
static void invent_sequences(comparison *self) {
    uint64_t seed = 1;
    for (int32_t i = 0; i < SEQUENCES; i++) {
        for (int32_t at = 0; at < MAX_ROWS; at++)
            self->tokens[i][at] = random_below(&seed, PROBE_TOKENS);
        for (int32_t at = 0; at < PAGES_EACH; at++)
            self->pages[i][at] = (PAGES_EACH - 1 - at) * SEQUENCES + i;
    }
    for (size_t i = 0; i < COUNT_OF(self->mask); i++)
        self->mask[i] = (uint32_t)random_next(&seed) & 0x11111111;
    for (size_t i = 0; i < COUNT_OF(self->features); i++)
        self->features[i] = random_signed(&seed);
}

static bool compile(comparison *self, side *own, ingle_error *error) {
    own->hidden = mem_array((size_t)self->limits.tokens * (size_t)self->width, sizeof(float));
    return own->hidden ? own->device->type->compile(own->device, &self->code, &self->limits, error)
                       : error_memory(error);
}

static bool prepare(comparison *self, ingle_error *error) {
    invent_sequences(self);
    self->width = build(&self->code, self->chosen, self->count, self->columns, self->merges);
    if (self->plan->samples)
        probes_add_sampler(&self->code, self->plan->soft_cap);
    self->limits.state_slots = self->code.state_count ? SEQUENCES : 0;
    return program_check(&self->code, error) &&
           (self->reference.device =
                backend_open(backend_reference.name, &(backend_options){0}, error)) &&
           compile(self, &self->reference, error) && compile(self, &self->tested, error);
}

/* ---- Running --------------------------------------------------------------------------------- */

static void ask_for_draw(const comparison *self, int32_t index, step_output *output) {
    static const ingle_token_value biases[] = {{3, 9}, {7, 10}, {PROBE_VOCAB - 1, 2}};
    static const ingle_sampling settings[MAX_DRAWS] = {
        {0, 0, 1, 0, 1, 0, 0, true, 1},
        {0.8f, 20, 0.9f, 0, 1, 0, 0, true, 2},
        {1, 0, 1, 0, 1, 0, 0, true, 3},
        {0.7f, 0, 1, 0.1f, 1.3f, 0.5f, 0.5f, true, 4, biases, COUNT_OF(biases)},
        {1.5f, 0, 0.6f, 0, 1, 0, 0, true, 5},
        {0, 0, 1, 0, 1, 0, 0, true, 6, biases, COUNT_OF(biases)},
    };
    output->sampling = &settings[index];
    output->history = self->tokens[0];
    output->history_count = PROBE_TOKENS;
    output->answer_start = 9;
    output->draw = self->lengths[0];
    output->wants_logprob = index % 2;
    output->top_count = index == 3 ? TOP_COUNT : 0;
    output->mask = index == 2 ? self->mask : NULL;
}

static int32_t row_count(step_shape shape) {
    return shape.rows[0] + shape.rows[1];
}

static int32_t draw_count(const comparison *self, step_shape shape) {
    return self->plan->samples ? MIN(row_count(shape), MAX_DRAWS) : 0;
}

/* Text and images come in turn. An image is a grid of four columns, and may be cut short. */
static step_row invent_row(const comparison *self, const step_sequence *run, int32_t at) {
    int32_t position = run->position + at, within = at % (TEXT_ROWS + IMAGE_ROWS) - TEXT_ROWS;
    int32_t first = position - within, turn = position / 2;
    if (within < 0)
        return (step_row){NULL, {turn, turn, turn}, position, position};
    return (step_row){self->features + (size_t)within * PROBE_SUPPLIED,
                      {first / 2, first / 2 + within / 4, first / 2 + within % 4},
                      first,
                      MIN(first + IMAGE_ROWS, run->position + run->row_count) - 1};
}

/* Every row is an output, the last first. */
static bool run_step(comparison *self, side *own, step_shape shape, ingle_error *error) {
    int32_t tokens[MAX_ROWS], saves[MAX_ROWS], rows = 0, count = 0;
    step_sequence sequences[SEQUENCES];
    for (int32_t i = 0; i < SEQUENCES && shape.rows[i]; i++) {
        sequences[count++] = (step_sequence){
            rows, shape.rows[i], self->lengths[i], self->pages[i], self->pages[i], i, i};
        for (int32_t at = 0; at < shape.rows[i]; at++, rows++) {
            tokens[rows] = self->tokens[i][self->lengths[i] + at];
            saves[rows] = at == shape.rows[i] - 1 ? i : -1;
            self->rows[rows] = invent_row(self, &sequences[i], at);
        }
    }
    for (int32_t i = 0; i < rows; i++) {
        own->outputs[i] = (step_output){rows - 1 - i, own->hidden + (size_t)i * self->width,
                                        i == 1 && self->plan->samples ? own->logits : NULL};
        if (i < draw_count(self, shape))
            ask_for_draw(self, i, &own->outputs[i]);
    }
    for (int32_t i = 0; i < rows * self->width; i++)
        own->hidden[i] = NAN;
    step batch = {rows,         tokens,         count,
                  sequences,    rows,           draw_count(self, shape),
                  own->outputs, .saves = saves, .rows = rows > 1 ? self->rows : NULL};
    return backend_run(own->device, &batch, error);
}

/* ---- Judging --------------------------------------------------------------------------------- */

static bool judge_row(comparison *self, const char *what, const float *got, const float *expected,
                      int32_t count, ingle_error *error) {
    float largest = 0;
    for (int32_t i = 0; i < count; i++)
        largest = MAX(largest, fabsf(expected[i]));
    for (int32_t i = 0; i < count; i++) {
        double share = fabsf(got[i] - expected[i]) / largest;
        if (!(share <= SELF_TEST_TOLERANCE))
            return error_set(error, INGLE_ERROR_DEVICE, "it gave %.4g in place of %.4g in %s",
                             got[i], expected[i], what);
        self->worst_error = MAX(self->worst_error, share);
    }
    return true;
}

static bool judge_draw(const step_output *got, const step_output *expected, ingle_error *error) {
    if (got->token != expected->token)
        return error_set(error, INGLE_ERROR_DEVICE, "it sampled the token %d in place of %d",
                         got->token, expected->token);
    bool agrees =
        !expected->wants_logprob || fabsf(got->logprob - expected->logprob) <= LOGIT_TOLERANCE;
    for (int32_t i = 0; i < expected->top_count; i++)
        agrees &= got->top[i].token == expected->top[i].token &&
                  fabsf(got->top[i].value - expected->top[i].value) <= LOGIT_TOLERANCE;
    return agrees || error_set(error, INGLE_ERROR_DEVICE, "it gave wrong log-probabilities");
}

static bool judge_step(comparison *self, step_shape shape, ingle_error *error) {
    const step_output *got = self->tested.outputs, *expected = self->reference.outputs;
    bool ok = true;
    for (int32_t at = 0; at < self->count; at++) /* the last rows merge with ones past the step's */
        for (int32_t i = self->merges[at] ? PROBE_MERGED - 1 : 0; ok && i < row_count(shape); i++) {
            view part = self->columns[at];
            ok = judge_row(self, self->chosen[at].name, got[i].hidden + part.column,
                           expected[i].hidden + part.column, part.width, error);
        }
    for (int32_t i = 0; ok && i < draw_count(self, shape); i++)
        ok = (!expected[i].logits || judge_row(self, "the logits", got[i].logits,
                                               expected[i].logits, PROBE_VOCAB, error)) &&
             judge_draw(&got[i], &expected[i], error);
    return ok;
}

static bool compare(comparison *self, const char *name, stage_listener listener,
                    ingle_error *error) {
    const suite *plan = self->plan;
    const step_shape shapes[] = {{"prompts", {plan->prompt_tokens, 5}},
                                 {"a short prompt", {plan->second_tokens}},
                                 {"a small batch", {1, 3}},
                                 {"two tokens", {1, 1}},
                                 {"one token", {1}}};
    _Static_assert(COUNT_OF(shapes) == SHAPES + 1, "a miscount");
    self->limits = (step_limits){row_count(shapes[0]) + PROBE_MERGED - 1,
                                 SEQUENCES,
                                 MAX_DRAWS,
                                 MAX_ROWS,
                                 PAGE_SIZE,
                                 SEQUENCES * PAGES_EACH};
    char stage[128];
    snprintf(stage, sizeof stage, "compiling %s", plan->name);
    stage_begin(listener, stage);
    backend_options options = {.int8_cache = plan->int8_cache};
    bool ok = (self->tested.device = backend_open(name, &options, error)) &&
              choose_probes(self, error) && (!self->count || prepare(self, error));
    for (size_t i = 0; ok && self->count && i < COUNT_OF(shapes); i++) {
        if (!row_count(shapes[i]))
            continue;
        snprintf(stage, sizeof stage, "running %s on %s", plan->name, shapes[i].name);
        stage_begin(listener, stage);
        ok = run_step(self, &self->reference, shapes[i], error) &&
             run_step(self, &self->tested, shapes[i], error) && judge_step(self, shapes[i], error);
        for (int32_t at = 0; at < SEQUENCES; at++)
            self->lengths[at] += shapes[i].rows[at];
    }
    return ok || error_prefix(error, "while %s", stage);
}

static int32_t op_suites(const test_scope *scope) {
    return scope->has[SCOPE_OPS] ? (int32_t)COUNT_OF(suites) : 0;
}

static int32_t use_suites(const test_scope *scope) {
    return DIV_UP(scope_count(scope) - scope->has[SCOPE_OPS], USES_AT_ONCE);
}

int32_t self_test_stages(const test_scope *scope) {
    return op_suites(scope) * (1 + SHAPES) + use_suites(scope) * (2 + SHAPES);
}

bool self_test_run(const char *name, const test_scope *scope, stage_listener listener,
                   double *worst_error, ingle_error *error) {
    bool ok = true;
    int32_t next_part = SCOPE_OPS + 1;
    for (int32_t i = 0; ok && i < op_suites(scope) + use_suites(scope); i++) {
        comparison *self = mem_array(1, sizeof *self);
        if (!self)
            return error_memory(error);
        self->plan = i < op_suites(scope) ? &suites[i] : &uses_suite;
        self->scope = scope;
        self->next_part = &next_part;
        ok = compare(self, name, listener, error);
        *worst_error = MAX(*worst_error, self->worst_error);
        backend_close(self->tested.device);
        backend_close(self->reference.device);
        free(self->tested.hidden);
        free(self->reference.hidden);
        program_free(&self->code);
        free(self);
    }
    return ok;
}
