/* Lays a program's buffers out in scratch memory, first fit, in the order that they come alive. */
#include "program/program.h"

#include "base/memory.h"

enum { LINE_FLOATS = 16 };

typedef struct lifetime {
    size_t last_op;
    size_t end; /* the first float past the buffer */
    bool placed;
} lifetime;

typedef struct planner {
    buffer_place *places;
    lifetime *lives;
    int32_t *alive; /* buffers, in order of offset */
    size_t alive_count;
    size_t total_floats;
} planner;

static void retire_before(planner *plan, size_t op_index) {
    size_t kept = 0;
    for (size_t i = 0; i < plan->alive_count; i++)
        if (plan->lives[plan->alive[i]].last_op >= op_index)
            plan->alive[kept++] = plan->alive[i];
    plan->alive_count = kept;
}

static bool place(planner *plan, int32_t index, int32_t rows, int32_t width) {
    size_t stride = (DIV_UP((size_t)width, LINE_FLOATS) | 1) * LINE_FLOATS, floats;
    if (!size_multiply((size_t)rows, stride, &floats))
        return false;
    size_t offset = 0, at = 0;
    while (at < plan->alive_count && plan->places[plan->alive[at]].offset - offset < floats)
        offset = plan->lives[plan->alive[at++]].end;
    memmove(plan->alive + at + 1, plan->alive + at, (plan->alive_count - at) * sizeof *plan->alive);
    plan->alive[at] = index;
    plan->alive_count++;
    plan->places[index] = (buffer_place){offset, stride};
    lifetime *life = &plan->lives[index];
    life->placed = true;
    if (!size_add(offset, floats, &life->end) || life->end > SIZE_MAX / sizeof(float))
        return false;
    plan->total_floats = MAX(plan->total_floats, life->end);
    return true;
}

static bool place_all(planner *plan, const program *code, const int32_t max_rows[3]) {
    for (size_t i = 0; i < code->op_count; i++) {
        view named[] = {code->ops[i].input, code->ops[i].extra, code->ops[i].output};
        size_t until =
            code->ops[i].kind == OP_EXPORT || code->ops[i].kind == OP_SAMPLE ? code->op_count : i;
        if (code->ops[i].kind == OP_GATHER && code->ops[i].recalls) /* for the next step too */
            plan->lives[code->ops[i].input.buffer].last_op = code->op_count;
        for (const view *part = named; part < named + COUNT_OF(named); part++)
            if (part->width)
                plan->lives[part->buffer].last_op = MAX(plan->lives[part->buffer].last_op, until);
    }
    for (size_t i = 0; i < code->op_count; i++) {
        retire_before(plan, i);
        view named[] = {code->ops[i].input, code->ops[i].extra, code->ops[i].output};
        for (const view *part = named; part < named + COUNT_OF(named); part++) {
            if (!part->width || plan->lives[part->buffer].placed)
                continue;
            program_buffer shape = code->buffers[part->buffer];
            if (!place(plan, part->buffer, max_rows[shape.rows], shape.width))
                return false;
        }
    }
    return true;
}

bool program_plan(const program *code, const int32_t max_rows[3], buffer_place *places,
                  size_t *total_floats, ingle_error *error) {
    for (size_t i = 0; i < code->buffer_count; i++)
        places[i] = (buffer_place){0, LINE_FLOATS}; /* for a buffer that no op names */
    planner plan = {.places = places,
                    .lives = mem_array(code->buffer_count, sizeof *plan.lives),
                    .alive = mem_array(code->buffer_count, sizeof *plan.alive)};
    bool ok = (plan.lives && plan.alive && place_all(&plan, code, max_rows)) || error_memory(error);
    free(plan.lives);
    free(plan.alive);
    *total_floats = plan.total_floats;
    return ok;
}
