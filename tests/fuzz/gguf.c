/* The input is the start of a GGUF file, whose tensors are all of one byte. It is read as a lone
 * header and as a whole file, and opened as a model. */
#include "base/gguf.h"

#include "folder.h"
#include "running.h"

enum { DATA_BYTES = 1 << 16, FILLER = 0x3C /* which makes a fair float of any width */ };

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    return 0;
}

static void read_value(const gguf_file *file, const gguf_value *value) {
    gguf_string *strings = NULL;
    double *numbers = NULL;
    int64_t *integers = NULL;
    size_t count;
    bool ok =
        value->kind == GGUF_STRING  ? gguf_read_strings(file, value->key, &strings, &count, NULL)
        : value->kind == GGUF_FLOAT ? gguf_read_numbers(file, value->key, &numbers, &count, NULL)
                                    : gguf_read_integers(file, value->key, &integers, &count, NULL);
    assert(ok && count == value->count);
    for (size_t i = 0; strings && i < count; i++)
        assert(strings[i].text[strings[i].size] == '\0');
    free(strings);
    free(numbers);
    free(integers);
}

static void read_header(const char *path) {
    gguf_file file;
    ingle_error error = {0};
    if (!gguf_open(path, &file, &error)) {
        assert(strstr(error.message, path));
        return;
    }
    for (size_t i = 0; i < file.value_count; i++)
        if (file.values[i].kind != GGUF_ARRAY)
            read_value(&file, &file.values[i]);
    for (const gguf_tensor *at = file.tensors; at < file.tensors + file.tensor_count; at++)
        assert(at->offset >= file.header_bytes &&
               (file.lacks_data || at->offset + at->bytes <= file.ranges.size));
    gguf_close(&file);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *header = "model.gguf" GGUF_HEADER_SUFFIX, *whole = "model.gguf";
    write_file(header, data, size);
    read_header(path_of(header));
    model_close(model_open(path_of(header), &(model_options){.config_only = true}, NULL));

    uint8_t *bytes = malloc(size + DATA_BYTES);
    assert(bytes);
    memset(bytes + size, FILLER, DATA_BYTES);
    write_file(whole, memcpy(bytes, data, size), size + DATA_BYTES);
    free(bytes);
    read_header(path_of(whole));
    open_and_run(path_of(whole));
    return 0;
}
