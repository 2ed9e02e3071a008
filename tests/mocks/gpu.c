/* A stand-in for a GPU that needs the self-test. Linked ahead of the library, it takes CUDA's place
 * as the first choice, under the name "fake". It computes on the CPU.
 *
 *   FAKE_GPU         one word for each adapter, which says how it behaves: see `is`
 *   FAKE_GPU_DRIVER  the driver's version
 *   FAKE_GPU_LOG     a file that gains a line for each open and compile, with the process's id
 */
#include "backend/backend.h"
#include "base/memory.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct fake {
    backend base;
    backend *inner;
    const char *word;
    bool int8_cache;
    program code; /* a copy, whose ops it may spoil */
} fake;

static bool is(const fake *self, const char *behaviour) {
    return strcspn(self->word, " ") == strlen(behaviour) &&
           strncmp(self->word, behaviour, strlen(behaviour)) == 0;
}

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

static void log_call(const char *call) {
    FILE *log = fopen(variable("FAKE_GPU_LOG"), "a");
    if (log) {
        fprintf(log, "%s %d\n", call, (int)getpid());
        fclose(log);
    }
}

static void misbehave(const fake *self, const char *call) {
    char crash[32], hang[32];
    snprintf(crash, sizeof crash, "%s-crashes", call);
    snprintf(hang, sizeof hang, "%s-hangs", call);
    if (is(self, crash)) {
        fprintf(stderr, "panic in %s/my drivers/libfake.so: no luck\n", variable("HOME"));
        abort();
    }
    while (is(self, hang))
        pause();
}

static bool fake_is_installed(void) {
    return *variable("FAKE_GPU");
}

static backend *fake_open(const backend_options *options, ingle_error *error) {
    const char *word = fake_is_installed() ? variable("FAKE_GPU") : NULL;
    long adapter = options->variant ? strtol(options->variant, NULL, 10) : 0;
    for (long i = 0; word && i < adapter; i++)
        word = strchr(word, ' ') ? strchr(word, ' ') + 1 : NULL;
    log_call("open");
    if (!word) {
        error_write(error, INGLE_ERROR_NOT_FOUND, "there is no such fake adapter");
        return NULL;
    }
    fake *self = mem_array(1, sizeof *self);
    if (!self || !(self->inner = backend_open("cpu", options, error))) {
        free(self);
        return NULL;
    }
    self->word = word;
    self->int8_cache = options->int8_cache;
    self->base = backend_on_host(&backend_cuda, self->inner->advice.flops);
    self->base.memory_bytes = self->inner->memory_bytes;
    self->base.software = is(self, "software");
    snprintf(self->base.description, sizeof self->base.description, "fake (%ld)", adapter);
    snprintf(self->base.identity, sizeof self->base.identity, "Fake %ld, driver %s", adapter,
             variable("FAKE_GPU_DRIVER"));
    misbehave(self, "open");
    return &self->base;
}

static bool fake_measure(backend *base, const program *code, const step_limits *limits,
                         backend_needs *needs, ingle_error *error) {
    fake *self = (fake *)base;
    backend_features listed = *backend_cpu.features;
    if (is(self, "lacks-states"))
        listed.ops[OP_DELTA_NET] = NULL;
    return features_check(&listed, "fake", code, error) &&
           self->inner->type->measure(self->inner, code, limits, needs, error);
}

/* Mistakes of the kind that a miscompiled kernel makes. */
static void spoil(const fake *self, op *action) {
    if (action->kind == OP_MATMUL && is(self, "wrong-3-bit") &&
        action->matmul.parts[0].matrix->format.id == FORMAT_AFFINE3)
        action->matmul.parts[0].bias = NULL;
    if (action->kind == OP_ROPE && is(self, "wrong-rope"))
        action->rope.pairs--;
    if (action->kind == OP_ATTEND && is(self, "wrong-window") && action->attend.sliding_window)
        action->attend.sliding_window--;
    if (action->kind == OP_ATTEND && is(self, "wrong-int8") && self->int8_cache)
        action->attend.scale *= 1.1f;
    if (action->kind == OP_ROPE && is(self, "wrong-axes"))
        action->rope.axes = NULL;
    if (action->kind == OP_ATTEND && is(self, "wrong-span") && action->attend.mask == MASK_SPAN)
        action->attend.mask = MASK_CAUSAL_AND_SPAN;
    if (action->kind == OP_ATTEND && is(self, "one-way") && action->attend.mask == MASK_SEQUENCE)
        action->attend.mask = MASK_CAUSAL;
    if (action->kind == OP_LAYER_NORM && is(self, "wrong-layer-norm"))
        action->layer_norm.epsilon = 0.5f;
    if (action->kind == OP_SUPPLY && is(self, "wrong-supply"))
        action->supply.adds = false;
    if (action->kind == OP_MERGE && is(self, "wrong-merge") && action->merge.averages)
        action->merge.rows = 1;
    if (action->kind == OP_EXPERTS && is(self, "wrong-experts"))
        action->experts.router.normalizes = false;
    if (action->kind == OP_SAMPLE && is(self, "wrong-cap"))
        action->soft_cap = 0;
}

static bool fake_compile(backend *base, const program *code, const step_limits *limits,
                         ingle_error *error) {
    fake *self = (fake *)base;
    log_call("compile");
    bool is_a_model = code->ops[1].layer > 0;
    if (is(self, "compile-fails") || (is(self, "model-fails") && is_a_model))
        return error_set(error, INGLE_ERROR_DEVICE, "the fake compiler gave up");
    if (is(self, "full"))
        return error_set(error, INGLE_ERROR_MEMORY, "the fake GPU is full");
    if (is(self, "killed"))
        raise(SIGKILL);
    self->code = *code;
    if (!(self->code.ops = mem_copy(code->ops, code->op_count, sizeof *code->ops)))
        return error_memory(error);
    for (size_t i = 0; i < code->op_count; i++)
        spoil(self, &self->code.ops[i]);
    return self->inner->type->compile(self->inner, &self->code, limits, error);
}

static void fake_submit(void *device, step *batch) {
    fake *self = device;
    misbehave(self, "run");
    for (int32_t i = 0; is(self, "wrong-mask") && i < batch->logits_count; i++)
        batch->outputs[i].mask = NULL;
    for (int32_t i = 0; is(self, "wrong-state") && i < batch->sequence_count; i++)
        batch->sequences[i].state = 1 - i;
    self->inner->type->submit(self->inner, batch);
}

static bool fake_wait(void *device, step *batch, ingle_error *error) {
    fake *self = device;
    bool ok = self->inner->type->wait(self->inner, batch, error);
    if (is(self, "wrong-decode") && batch->token_count == 1 && batch->outputs[0].hidden)
        batch->outputs[0].hidden[5] = NAN;
    return ok;
}

static void fake_close(backend *base) {
    fake *self = (fake *)base;
    backend_close(self->inner);
    free(self->code.ops);
    free(self);
}

const backend_type backend_cuda = {"fake",
                                   fake_open,
                                   fake_measure,
                                   fake_compile,
                                   fake_submit,
                                   fake_wait,
                                   fake_close,
                                   .needs_self_test = true,
                                   .is_installed = fake_is_installed,
                                   .has_adapters = true};
