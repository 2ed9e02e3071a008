/* The card's slots for experts that stay in main memory, and bringing experts to them. */
#pragma once

#include "backend/cuda/device.h"
#include "backend/cuda/kernels/panels_arguments.h"
#include "backend/offload/mover.h"

/* A stream of its own, so that one lane's copies run while the other's are unpacked. */
typedef struct cuda_lane {
    card card; /* a copy that holds nothing */
    void *done;
    uint8_t *staged;
} cuda_lane;

typedef struct cuda_pool {
    int32_t layer;          /* the first that uses it */
    int32_t shared, routed; /* experts of all that do */
    cuda_matrix matrices[2];
    cuda_unpacking job;
} cuda_pool;

typedef struct cuda_pools {
    const expert_store *store;
    cache_layer *layers;
    cuda_pool *items;
    int32_t *slots; /* [pool] */
    void **records; /* [layer]: where kernels can read the store's, or NULL */
    int32_t count;
    size_t staging_bytes; /* of a lane */
    cuda_lane lanes[MOVER_LANES];
    /* For experts that stay in their files */
    thread_pool *packers;
    uint8_t *record;
} cuda_pools;

/* Touches no card. Call cuda_pools_free even after a failure. */
bool cuda_pools_plan(cuda_pools *self, const expert_store *store);
/* With the shared experts, and one more slot in each pool. */
uint64_t cuda_pools_least_bytes(cuda_pools *self);
/* Takes as many slots as fit in base.expert_cache_bytes, which it lowers to their size, and gives
 * each op its matrices. The store must be loaded. */
void cuda_pools_take(cuda_pools *self, cuda *device);
void cuda_pools_free(cuda_pools *self);

expert_carrier cuda_pools_carrier(cuda_pools *self);
