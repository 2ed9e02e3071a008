/* What a GPU and its host tell one another about experts, in memory that both can reach.
 *
 * The GPU posts a request for each EXPERTS op that has rows. It awaits a reply only if it lacks an
 * expert, asks for a plan, or is about to reuse a request's place. Its table of slots changes by
 * replies alone, so the host may take a slot away whenever a reply is awaited. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { MAIL_REQUESTS = 16, MAIL_PATIENCE_SECONDS = 600 };

/* Request n lies at n % MAIL_REQUESTS. They count from 1. */
typedef struct expert_request {
    uint32_t stamp; /* MAIL_STAMP, written once all the rest of the request can be read */
    int32_t layer;  /* among the EXPERTS ops */
    int32_t rows;
    int32_t is_plan; /* the op has yet to start, and asks for the experts that it will use */
    /* 0, or the CPU is to compute only so many of the inner values of each expert that is lacking.
     * The GPU fetches the weights of the others, straight from main memory. */
    int32_t inner;
    uint32_t last_fetch; /* nanoseconds from the request before until the GPU had done that */
    int32_t padding[10];
} expert_request;

#define MAIL_STAMP(number, is_awaited) ((uint32_t)(number) << 1 | (is_awaited))

/* As expert_pick, but with ~expert for one that the GPU holds. */
typedef struct mail_pick {
    int32_t expert;
    float weight;
} mail_pick;

/* To the table, which has an entry for each expert of each layer. A reply names an entry once. */
typedef struct slot_change {
    int32_t entry;
    int32_t slot; /* or -1 */
} slot_change;

/* A reply is one word. `share` is of the inner values that the GPU should take from now on. */
enum { MAIL_SHARE_UNITS = 256 };
#define MAIL_REPLY(stamp, share, changes) \
    ((uint64_t)(changes) << 40 | (uint64_t)(share) << 32 | (stamp))
#define MAIL_REPLY_SHARE(reply) ((int32_t)((reply) >> 32 & (MAIL_SHARE_UNITS - 1)))
#define MAIL_REPLY_CHANGES(reply) ((int32_t)((reply) >> 40))

typedef struct expert_mail {
    /* The GPU writes these. */
    expert_request *requests;
    mail_pick *picks;  /* [request][picks_each]: [row][chosen] */
    float *inputs;     /* [row][pitch], for the rows that lack an expert */
    uint32_t *gave_up; /* on a reply. It then posts no more */

    /* And the host these. */
    float *sums; /* of the experts that those rows lack */
    slot_change *changes;
    uint64_t *reply; /* last */

    int32_t picks_each, pitch;
} expert_mail;
