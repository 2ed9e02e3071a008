/* The input is the header of a GGUF model, and then that of its mmproj file. */
#include "base/gguf.h"
#include "models/senses.h"

#include "folder.h"

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *model = "model.gguf" GGUF_HEADER_SUFFIX, *projector = "mmproj" GGUF_HEADER_SUFFIX;
    const uint8_t *second = size ? memmem(data + 1, size - 1, "GGUF", 4) : NULL;
    if (!second)
        return 0;
    write_file(model, data, (size_t)(second - data));
    write_file(projector, second, size - (size_t)(second - data));
    char *path = strdup(path_of(projector));
    ingle_error error = {0};
    senses *eyes = senses_open(path_of(model), path, true, &error);
    assert(eyes || *error.message);
    if (!senses_lack(eyes, NULL, MEDIUM_IMAGE))
        vision_lay_out(eyes, 300, 200, &(media_layout){0}, NULL, NULL);
    senses_close(eyes);
    free(path);
    return 0;
}
