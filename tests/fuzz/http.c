/* The input is a request's bytes. They must read the same at once as one by one. */
#include "base/memory.h"
#include "server/arrival.h"

#include <assert.h>
#include <string.h>

enum { MAX_BODY_BYTES = 100 };

static size_t feed(arrival *request, const uint8_t *data, size_t size, size_t piece) {
    size_t at = 0;
    while (at < size && request->stage != ARRIVAL_WHOLE && !request->problem.status)
        at += arrival_read(request, (const char *)data + at, MIN(piece, size - at), MAX_BODY_BYTES);
    return at;
}

static bool is_same(const buffer *a, const buffer *b) {
    return a->size == b->size && memcmp(buffer_string(a), buffer_string(b), a->size) == 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    arrival a = {0}, b = {0};
    size_t taken = feed(&a, data, size, size);
    bool ends_alike = feed(&b, data, size, 1) == taken;
    assert(a.stage == b.stage && a.problem.status == b.problem.status);
    assert(ends_alike || a.problem.status);
    assert(is_same(&a.path, &b.path) && is_same(&a.headers, &b.headers));
    assert(is_same(&a.body, &b.body) && a.body.size <= MAX_BODY_BYTES);
    const char *origin = arrival_header(&a, "Origin"); /* which a reply repeats */
    assert(!origin || !strpbrk(origin, "\r\n"));
    arrival_free(&a);
    arrival_free(&b);
    return 0;
}
