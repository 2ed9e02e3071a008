/* Gives a back end a model with something that it lacks.
 *
 *     refusal_driver MODEL DEVICE FAULT...
 *
 * A fault is one of new-op, new-format, new-gate, new-epilogue and new-shared-expert, which plant a
 * value that no back end knows; or the name of an op, an option or a weight format, which is struck
 * from this one's lists. For each it prints a line with measure's refusal, and one with compile's.
 */
#include "backend/backend.h"
#include "base/memory.h"
#include "models/model.h"

#include <stdio.h>
#include <string.h>

enum { UNKNOWN = 63, LIST_BYTES = 512 };

static void plant(op *action, const char *fault) {
    static weight table;
    if (action->kind == OP_EMBED && strcmp(fault, "new-format") == 0) {
        table = *action->embed.table;
        table.format.id = FORMAT_COUNT;
        action->embed.table = &table;
    }
    if (action->kind == OP_ROPE && strcmp(fault, "new-op") == 0)
        action->kind = OP_KIND_COUNT;
    if (action->kind == OP_MATMUL && strcmp(fault, "new-epilogue") == 0)
        action->matmul.epilogue = (matmul_epilogue)UNKNOWN;
    if (action->kind == OP_EXPERTS && strcmp(fault, "new-gate") == 0)
        action->experts.gate.kind = (gate_kind)UNKNOWN;
    if (action->kind == OP_EXPERTS && strcmp(fault, "new-shared-expert") == 0)
        action->experts.router.shared = (shared_expert)UNKNOWN;
}

/* Lengthens the word, so that a back end that matched only its start would still find it. */
static const char *strike(const char *list, const char *word, char room[LIST_BYTES]) {
    if (!list)
        return NULL;
    char wanted[LIST_BYTES];
    snprintf(room, LIST_BYTES, " %s ", list);
    size_t length =
        (size_t)snprintf(wanted, sizeof wanted, " %s%c", word, strchr(list, ',') ? ',' : ' ');
    char *at = strstr(room, wanted);
    if (at) {
        memmove(at + length, at + length - 1, strlen(at + length - 1) + 1);
        at[length - 1] = '2';
    }
    return room;
}

static void show(bool ok, const ingle_error *error) {
    puts(!ok && error->status == INGLE_ERROR_UNSUPPORTED ? error->message : "no refusal");
}

static bool try_fault(backend *device, program code, const char *fault, ingle_error *error) {
    static char rooms[OP_KIND_COUNT + 1][LIST_BYTES];
    const backend_type *own = device->type;
    backend_type type = *own;
    backend_features listed = *own->features;
    type.features = &listed;
    for (op_kind kind = 0; kind < OP_KIND_COUNT; kind++)
        listed.ops[kind] =
            strcmp(op_name(kind), fault) ? strike(listed.ops[kind], fault, rooms[kind]) : NULL;
    listed.formats = strike(listed.formats, fault, rooms[OP_KIND_COUNT]);
    if (!(code.ops = mem_copy(code.ops, code.op_count, sizeof *code.ops)))
        return error_memory(error);
    for (size_t i = 0; i < code.op_count; i++)
        plant(&code.ops[i], fault);
    step_limits limits = {16, 1, 1, 16, 16, 1, .state_slots = 1};
    device->type = &type;
    bool fits = type.measure(device, &code, &limits, &(backend_needs){0}, error);
    show(fits, error);
    show(fits || type.compile(device, &code, &limits, error), error);
    device->type = own;
    free(code.ops);
    return true;
}

int main(int count, char **words) {
    if (count < 4) {
        fputs("usage: refusal_driver MODEL DEVICE FAULT...\n", stderr);
        return 2;
    }
    ingle_error error;
    model_network *network = model_open(words[1], NULL, &error);
    backend *device = network ? backend_open(words[2], &(backend_options){1}, &error) : NULL;
    bool ok = device != NULL;
    for (int i = 3; ok && i < count; i++)
        ok = try_fault(device, network->code, words[i], &error);
    backend_close(device);
    model_close(network);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return !ok;
}
