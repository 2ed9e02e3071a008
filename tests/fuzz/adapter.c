/* The input is adapter_config.json and a safetensors header, with a form feed between them. The
 * adapter is put on a tiny model of random weights in each way, and what loads is run. */
#include "backend/backend.h"
#include "base/memory.h"
#include "folder.h"
#include "models/model.h"

#include <string.h>

enum { DATA_BYTES = 4096 };

static const char model_config[] =
    "{\"model_type\":\"llama\",\"vocab_size\":3,\"hidden_size\":4,\"intermediate_size\":2,"
    "\"num_hidden_layers\":1,\"num_attention_heads\":2,\"num_key_value_heads\":1,\"head_dim\":4,"
    "\"tie_word_embeddings\":true}";

static void write_weights(const uint8_t *header, uint64_t size) {
    size_t total = sizeof size + (size_t)size + DATA_BYTES;
    uint8_t *file = mem_array(total, 1);
    assert(file);
    memset(file, 0x3C, total);
    memcpy(file, &size, sizeof size);
    memcpy(file + sizeof size, header, (size_t)size);
    write_file("adapter_model.safetensors", file, total);
    free(file);
}

static void run(const model_network *network, int32_t lora) {
    int32_t tokens[] = {0, 2}, page = 0;
    step_output output = {.row = 1, .wants_logprob = true};
    step batch = {2, tokens, 1, &(step_sequence){0, 2, 0, &page, .lora = lora}, 1, 1, &output};
    step_limits limits = {2, 1, 1, 2, 16, 1};
    backend *device = backend_open("cpu", &(backend_options){.threads = 1}, NULL);
    if (device && device->type->compile(device, &network->code, &limits, NULL))
        backend_run(device, &batch, NULL);
    backend_close(device);
}

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    write_file("config.json", model_config, strlen(model_config));
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *feed = memchr(data, '\f', size);
    if (!feed)
        return 0;
    write_file("adapter_config.json", data, (size_t)(feed - data));
    write_weights(feed + 1, size - (size_t)(feed + 1 - data));
    for (int32_t way = 0; way < 3; way++) {
        ingle_lora lora = {way == 1 ? "named" : NULL, folder};
        model_options options = {.config_only = true,
                                 .threads = 1,
                                 .loras = &lora,
                                 .lora_count = 1,
                                 .lora_use = way == 2 ? LORA_MERGE : LORA_RUN};
        ingle_error error = {0};
        model_network *network = model_open(folder, &options, &error);
        assert(network || (error.status != INGLE_OK && error.message[0]));
        if (network)
            run(network, way == 1);
        model_close(network);
    }
    return 0;
}
