/* The tags that models put around their reasoning. */
#pragma once

typedef struct reasoning_tags {
    const char *open;
    const char *close;
} reasoning_tags;

/* All ASCII, and no tag holds a byte that could begin a tag, other than its first. */
static const reasoning_tags reasoning_styles[] = {
    {"<think>", "</think>"},
    {"[THINK]", "[/THINK]"},
};
