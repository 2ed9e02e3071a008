/* The input is a model's config.json and a draft head's, with a form feed between them. With none
 * for the head, it is the model's own MTP layer. The weights are random, and each part is then run.
 */
#include "backend/backend.h"
#include "base/memory.h"
#include "folder.h"
#include "models/model.h"

enum { MAX_RUN_BYTES = 400000 };

static char head_folder[] = "/tmp/ingle-fuzz-XXXXXX", head_config[sizeof head_folder + 16];

static void remove_head(void) {
    unlink(head_config);
    rmdir(head_folder);
}

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    if (!mkdtemp(head_folder))
        abort();
    snprintf(head_config, sizeof head_config, "%s/config.json", head_folder);
    return atexit(remove_head);
}

static void run(const model_network *network) {
    int32_t tokens[] = {0, network->info.vocab_size - 1}, page = 0, saves[] = {-1, 0};
    step_limits limits = {2, 1, 1, 2, 16, 1, .state_slots = 1};
    backend *device = backend_open("cpu", &(backend_options){.threads = 1}, NULL);
    bool is_ready = device && device->type->compile(device, &network->code, &limits, NULL);
    for (program_part part = PART_MODEL; is_ready && part < PART_COUNT; part++) {
        int32_t outputs = part != PART_FILL;
        step batch = {2,
                      tokens,
                      1,
                      &(step_sequence){0, 2, 0, &page},
                      outputs,
                      outputs,
                      &(step_output){.row = 1},
                      .saves = saves,
                      .part = part,
                      .recalled = (int32_t[]){0, 1}};
        backend_run(device, &batch, NULL);
    }
    backend_close(device);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *end = memchr(data, '\f', size);
    size_t length = end ? (size_t)(end - data) : size;
    write_file("head", data + length + (end != NULL), size - length - (end != NULL));
    bool is_given = rename(path_of("head"), head_config) == 0;
    write_file("config.json", data, length);
    if (is_given && !model_is_draft_head(head_folder))
        return 0;
    model_options options = {
        .config_only = true, .drafts = true, .draft_head = is_given ? head_folder : NULL};
    ingle_error error = {0};
    model_network *network = model_open(folder, &options, &error);
    assert(network || (error.status != INGLE_OK && error.message[0]));
    assert(!network || !is_given || network->head.name);
    if (network && network->head.name && network->info.weight_bytes <= MAX_RUN_BYTES)
        run(network);
    model_close(network);
    return 0;
}
