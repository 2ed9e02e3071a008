/* The input is generation_config.json. Whatever defaults it gives must pass as a request's. */
#include "api/checks.h"
#include "api/generation.h"
#include "folder.h"

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    write_file("generation_config.json", data, size);
    request_rules rules = {0};
    ingle_error error = {0};
    bool ok = generation_read(folder, &rules, &(bool){false}, &error);
    assert(ok ? check_request_options(&rules.defaults, 1, NULL) : error.message[0]);
    request_rules_free(&rules);
    return 0;
}
