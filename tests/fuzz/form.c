/* A Content-Type, a newline and a body: it is refused, or its fields lie in it in order. */
#include "server/form.h"
#include "base/memory.h"

#include <assert.h>
#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data, *end = text + size, *body = memchr(text, '\n', size);
    if (!body)
        return 0;
    char *type = mem_string_sized(text, (size_t)(body++ - text));
    form parts;
    failure problem = {0};
    bool ok = form_parse(type, body, (size_t)(end - body), &parts, &problem);
    assert(ok || problem.status == 400);
    for (const form_field *each = parts.fields; ok && each < parts.fields + parts.count; each++) {
        assert(body < each->name && each->name + each->name_size < each->value);
        body = each->value + each->size;
        assert(body < end);
    }
    free(type);
    return 0;
}
