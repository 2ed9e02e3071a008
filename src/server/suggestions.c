#include "server/suggestions.h"

#include "base/memory.h"

#include <inttypes.h>

enum { SPARE_BYTES = 500000000, SPARE_SHARE = 8 }; /* beside the weights, for a useful context */

static const struct {
    const char *name, *description;
    uint64_t megabytes; /* to download, roughly */
    bool sees_images;
} models[] = {
    {"mlx-community/Qwen3-0.6B-4bit", "The smallest that can think and call tools", 350},
    {"HuggingFaceTB/SmolVLM-256M-Instruct", "A tiny one that describes images", 520, true},
    {INGLE_DEFAULT_MODEL, "A quick all-rounder", 980},
    {"mlx-community/Qwen3-4B-Instruct-2507-4bit", "Better answers, without thinking first", 2300},
    {"mlx-community/Qwen3-VL-4B-Instruct-4bit", "Reads photos and screenshots", 3100, true},
    {"mlx-community/gemma-3-12b-it-4bit", "Writes well in many languages", 8100, true},
    {"mlx-community/gpt-oss-20b-MXFP4-Q8", "Reasons well, and is quick for its size", 12100},
    {"mlx-community/Qwen3-Coder-30B-A3B-Instruct-4bit", "For code and coding agents", 17200},
};

static const char *word(bool value) {
    return value ? "true" : "false";
}

/* A server of one model has no budget, and downloads nothing. */
bool suggestions_answer(const server_view *view, buffer *reply, failure *problem) {
    (void)problem;
    uint64_t room_bytes = model_manager_rules(view->models)->room_bytes;
    bool can_download = !model_manager_only(view->models);
    buffer_add_format(reply, "{\"can_download\":%s,\"memory\":%" PRIu64 ",\"models\":[",
                      word(can_download), model_manager_budget_bytes(view->models));
    for (size_t i = 0; can_download && i < COUNT_OF(models); i++) {
        uint64_t bytes = models[i].megabytes * 1000000;
        buffer_add_format(reply,
                          "%s{\"name\":\"%s\",\"description\":\"%s\",\"size\":%" PRIu64
                          ",\"sees_images\":%s,\"fits\":%s,\"downloaded\":%s}",
                          i ? "," : "", models[i].name, models[i].description, bytes,
                          word(models[i].sees_images),
                          word(bytes + bytes / SPARE_SHARE + SPARE_BYTES <= room_bytes),
                          word(model_manager_find(view->models, models[i].name, NULL)));
    }
    buffer_add_string(reply, "]}");
    return true;
}
