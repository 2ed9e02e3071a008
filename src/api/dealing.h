/* Deals a model's layers out to devices, once the sizes of its steps and pools are settled. */
#pragma once

#include "backend/split.h"

/* What some layers take. */
typedef struct seat_load {
    uint64_t weight_bytes; /* on the device */
    uint64_t scratch_bytes, cache_bytes;
    uint64_t expert_bytes; /* in main memory or in their files, and no part of weight_bytes */
    uint64_t expert_cache_bytes;
    uint64_t host_bytes; /* as in backend_needs */
    bool passes_ceiling; /* the device cannot have pools so large */
} seat_load;

/* A device's place in a split. It runs the program's pieces `first` to `end` - 1. */
typedef struct seat {
    char name[64];
    backend *device;
    uint64_t room_bytes;  /* that it may take */
    uint64_t guest_bytes; /* of those, for a draft model and an encoder */
    int32_t first, end;
    seat_load load;
} seat;

typedef struct deal {
    const program *code;
    step_limits limits;
    size_t *cuts; /* [pieces + 1]: the ops at which the embedding and each layer begin */
    int32_t pieces;
    /* The first is the host's, which takes what the others have no room for, if it is to. */
    seat seats[SPLIT_MAX_DEVICES];
    int32_t count;
    /* 0, or the last two seats are one card. The last then takes just so many pieces, whose experts
     * need no copy in main memory, and leaves the rest of their room to the other. */
    int32_t kept_pieces;
} deal;

/* Finds `cuts` (free). The last layer and the head are one piece. */
bool deal_cut(deal *self, ingle_error *error);

/* Fails with INGLE_ERROR_MEMORY if the last seat cannot hold the last piece, which is then its
 * load, or if too many pieces are left for the host. Its room is not checked. */
bool deal_layers(deal *self, int32_t most_on_host, ingle_error *error);

/* Of the pools of pages. */
uint64_t deal_page_bytes(const backend_needs *needs, const step_limits *limits);

static inline uint64_t seat_bytes(const seat *self) {
    const seat_load *load = &self->load;
    return self->guest_bytes + load->weight_bytes + load->scratch_bytes + load->cache_bytes +
           load->expert_cache_bytes;
}

/* Says in a line which device holds what. */
void deal_describe(const deal *self, char *text, size_t size);
