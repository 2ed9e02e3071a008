/* The loop of a driver that answers each line of JSON with another. With "starves", each allocation
 * first fails in turn. */
#pragma once

#include "base/json.h"
#include "base/memory.h"

#include <stdio.h>
#include <string.h>

typedef bool answer_fn(const json_object *request, json_object *reply, ingle_error *error);

static inline void starve(answer_fn *answer, const json_object *request, json_object *reply) {
    for (long count = 0;; count++) {
        ingle_error error = {0};
        mem_fail_after(count);
        bool ok = answer(request, reply, &error);
        if (!mem_fail_after(-1)) {
            json_put_integer(reply, "failures", count);
            return;
        }
        if (ok || error.status != INGLE_ERROR_MEMORY)
            json_put_string(reply, "error", error.message);
    }
}

static inline int answer_lines(answer_fn *answer) {
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        json_object *request = NULL, *reply = json_object_new_object();
        ingle_error error = {0};
        bool ok = json_parse(line, strlen(line), JSON_STRICT, &request, &error);
        if (json_get(request, "starves"))
            starve(answer, request, reply);
        if (!ok || !answer(request, reply, &error))
            json_put_string(reply, "error", error.message);
        puts(json_object_to_json_string(reply));
        json_object_put(request);
        json_object_put(reply);
    }
    free(line);
    return 0;
}
