/* The stand-in for Metal's command buffers and encoders. Nothing runs until it is waited for, so a
 * caller that looks too early sees no results. */
#include "objects.h"

#include <stdlib.h>
#include <string.h>

enum { NOT_ENQUEUED = 0, COMMITTED = 2, COMPLETED = 4, FAILED = 5 };
enum { OFFSET_ALIGNMENT = 4, MAX_INLINE_BYTES = 4096 };

/* A dispatch, or what an encoder has been told so far. It holds a reference to each object. */
typedef struct command {
    object *pipeline, *buffers[MAX_BINDINGS];
    size_t offsets[MAX_BINDINGS];
    uint64_t groups[3];
    unsigned threads;
    size_t room_bytes;
    struct command *next;
} command;

typedef struct command_buffer {
    uint64_t status;
    bool encoding;
    command *first, *last;
} command_buffer;

typedef struct encoder {
    object *owner; /* NULL once it has ended */
    command bound;
} encoder;

static void replace(object **held, object *other) {
    if (other)
        object_retain(other);
    if (*held)
        object_release(*held);
    *held = other;
}

static void let_go(command *held) {
    replace(&held->pipeline, NULL);
    for (int i = 0; i < MAX_BINDINGS; i++)
        replace(&held->buffers[i], NULL);
}

static void free_commands(object *self) {
    command_buffer *commands = self->state;
    if (commands->status == COMMITTED)
        emulator_fault("a command buffer was committed and never waited for");
    for (command *each = commands->first, *next; each; each = next) {
        next = each->next;
        let_go(each);
        free(each);
    }
}

METHOD(make_commands) {
    if (must_fail())
        return NOTHING;
    object *made = object_new("CommandBuffer", sizeof(command_buffer));
    made->destroy = free_commands;
    return OBJECT(object_autorelease(made));
}

static command_buffer *idle(object *self) {
    command_buffer *commands = self->state;
    if (commands->status != NOT_ENQUEUED || commands->encoding)
        emulator_fault("a command buffer is already committed, or has an encoder open");
    return commands;
}

static void free_encoder(object *self) {
    if (((encoder *)self->state)->owner)
        emulator_fault("an encoder was released without endEncoding");
}

METHOD(make_encoder) {
    if (must_fail())
        return NOTHING;
    idle(self)->encoding = true;
    object *made = object_new("ComputeCommandEncoder", sizeof(encoder));
    replace(&((encoder *)made->state)->owner, self);
    made->destroy = free_encoder;
    return OBJECT(object_autorelease(made));
}

static encoder *still_open(object *self) {
    encoder *open = self->state;
    if (!open->owner)
        emulator_fault("an encoder is used after endEncoding");
    return open;
}

METHOD(set_pipeline) {
    replace(&still_open(self)->bound.pipeline, arguments[0].object);
    return NOTHING;
}

static void bind(object *self, object *buffer, uint64_t offset, uint64_t index) {
    if (index >= MAX_BINDINGS)
        emulator_fault("the index %zu exceeds the table of buffers", (size_t)index);
    if (offset % OFFSET_ALIGNMENT || offset >= ((region *)buffer->state)->size)
        emulator_fault("the offset %zu is misaligned or beyond its buffer", (size_t)offset);
    command *bound = &still_open(self)->bound;
    replace(&bound->buffers[index], buffer);
    bound->offsets[index] = offset;
}

METHOD(set_buffer) {
    bind(self, arguments[0].object, arguments[1].number, arguments[2].number);
    return NOTHING;
}

static void free_bytes(object *self) {
    free(((region *)self->state)->bytes);
}

METHOD(set_bytes) {
    size_t size = arguments[1].number;
    if (!size || size > MAX_INLINE_BYTES)
        emulator_fault("setBytes is given %zu bytes, which is none or exceeds its limit", size);
    object *copy = object_new("Bytes", sizeof(region));
    *(region *)copy->state = (region){memcpy(malloc(size), arguments[0].pointer, size), size};
    copy->destroy = free_bytes;
    bind(self, copy, 0, arguments[2].number);
    object_release(copy);
    return NOTHING;
}

METHOD(set_room) {
    if (arguments[0].number % 16 || arguments[1].number)
        emulator_fault("threadgroup memory is not a multiple of 16 bytes, or not at index 0");
    still_open(self)->bound.room_bytes = arguments[0].number;
    return NOTHING;
}

/* Threadgroup memory stays set, and counts against a later kernel that has no use for it. */
static void check_bindings(const command *bound) {
    const emulated_kernel *kernel = ((const code *)bound->pipeline->state)->kernels;
    if ((kernel->takes_room && !bound->room_bytes) ||
        static_threadgroup_bytes(kernel) + bound->room_bytes > THREADGROUP_MEMORY)
        emulator_fault("the threadgroup memory of %s is not set, or exceeds its limit",
                       kernel->name);
    for (const emulated_binding *wanted = kernel->bindings; wanted->name; wanted++) {
        const object *buffer = bound->buffers[wanted->index];
        size_t offset = bound->offsets[wanted->index];
        if (!buffer || offset + wanted->bytes > ((region *)buffer->state)->size)
            emulator_fault("%s of %s is not bound, or too short", wanted->name, kernel->name);
        if (offset % wanted->alignment)
            emulator_fault("%s of %s is misaligned", wanted->name, kernel->name);
        if (wanted->writable && strcmp(buffer->class, "Bytes") == 0)
            emulator_fault("%s of %s is writable, and given by setBytes", wanted->name,
                           kernel->name);
    }
}

METHOD(dispatch) {
    encoder *open = still_open(self);
    const uint64_t *groups = arguments[0].size, *threads = arguments[1].size;
    if (!open->bound.pipeline || !groups[0] || !groups[1] || !groups[2])
        emulator_fault("a dispatch has no pipeline or no threadgroups");
    if (!threads[0] || threads[0] % SIMD_LANES || threads[1] != 1 || threads[2] != 1)
        emulator_fault("a threadgroup is not one row of whole simdgroups");
    if (threads[0] > thread_limit())
        emulator_fault("%zu threads exceed the pipeline's limit", (size_t)threads[0]);
    check_bindings(&open->bound);
    command *added = malloc(sizeof *added);
    *added = open->bound;
    memcpy(added->groups, groups, sizeof added->groups);
    added->threads = threads[0];
    object_retain(added->pipeline);
    for (int i = 0; i < MAX_BINDINGS; i++)
        if (added->buffers[i])
            object_retain(added->buffers[i]);
    command_buffer *commands = open->owner->state;
    *(commands->last ? &commands->last->next : &commands->first) = added;
    commands->last = added;
    totals.dispatches++;
    return NOTHING;
}

METHOD(end_encoding) {
    encoder *open = still_open(self);
    ((command_buffer *)open->owner->state)->encoding = false;
    let_go(&open->bound);
    replace(&open->owner, NULL);
    return NOTHING;
}

METHOD(commit) {
    idle(self)->status = COMMITTED;
    totals.commits++;
    return NOTHING;
}

static void run(const command *each) {
    const code *pipeline = each->pipeline->state;
    for (size_t i = 0; pipeline->constants[i].name; i++)
        memcpy(pipeline->constants[i].value, &pipeline->values[i], sizeof *pipeline->values);
    bound_region bindings[MAX_BINDINGS];
    for (int i = 0; i < MAX_BINDINGS; i++)
        bindings[i] =
            (bound_region){each->buffers[i] ? each->buffers[i]->state : NULL, each->offsets[i]};
    machine_run(pipeline->kernels, bindings, each->groups, each->threads, each->room_bytes);
}

/* With FAKE_METAL_IDLE, commands are checked and not run. */
METHOD(wait_for) {
    command_buffer *commands = self->state;
    if (commands->status == NOT_ENQUEUED)
        emulator_fault("a command buffer that was not committed is waited for");
    if (commands->status != COMMITTED)
        return NOTHING;
    commands->status = must_fail() ? FAILED : COMPLETED;
    if (commands->status == COMPLETED && !setting("IDLE", 0))
        for (const command *each = commands->first; each; each = each->next)
            run(each);
    return NOTHING;
}

METHOD(status) {
    return NUMBER(((command_buffer *)self->state)->status);
}

METHOD(error_of) {
    return OBJECT(status(self, NULL).number == FAILED ? error_new("a planted fault") : NULL);
}

const method command_methods[] = {
    {"CommandQueue", "commandBuffer", "", make_commands},
    {"CommandBuffer", "computeCommandEncoder", "", make_encoder},
    {"CommandBuffer", "commit", "", commit},
    {"CommandBuffer", "waitUntilCompleted", "", wait_for},
    {"CommandBuffer", "status", "", status},
    {"CommandBuffer", "error", "", error_of},
    {"ComputeCommandEncoder", "setComputePipelineState:", "ComputePipelineState", set_pipeline},
    {"ComputeCommandEncoder", "setBuffer:offset:atIndex:", "Buffer number number", set_buffer},
    {"ComputeCommandEncoder", "setBytes:length:atIndex:", "pointer number number", set_bytes},
    {"ComputeCommandEncoder", "setThreadgroupMemoryLength:atIndex:", "number number", set_room},
    {"ComputeCommandEncoder", "dispatchThreadgroups:threadsPerThreadgroup:", "size size", dispatch},
    {"ComputeCommandEncoder", "endEncoding", "", end_encoding},
    {0},
};
