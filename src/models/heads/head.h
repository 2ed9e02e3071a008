/* Building a draft head (program/draft_head.h) at the end of a model's program. It has a checkpoint
 * of its own, whose errors are sticky and apart from the model's. */
#pragma once

#include "models/builder.h"
#include "program/draft_head.h"

typedef enum head_kind { HEAD_NONE, HEAD_MTP, HEAD_ASSISTANT, HEAD_EAGLE3, HEAD_DFLASH } head_kind;

enum { HEAD_MAX_TAPS = 16, HEAD_MAX_BLOCK = 64 };

typedef struct head_builder {
    /* The caller's to set. */
    const char *path;   /* of a head that was asked for; or NULL, for the model's own MTP layer */
    const char *folder; /* the model's, or NULL */
    bool config_only, is_shape;
    scheme *rounding;

    head_kind kind;
    checkpoint *source; /* NULL if there is no head */
    bool is_borrowed;   /* its files are the model's */
    draft_head_traits traits;
    const struct mtp_names *names;

    /* What it takes from the model. */
    int32_t taps[HEAD_MAX_TAPS], tap_count; /* layers whose inputs it reads, and not the end */
    view tapped;                            /* those, side by side */
    view carried;                           /* what its steps recall */
    op embed, head, sample;
    view context; /* DFlash: what takes the place of each layer's input in PART_FILL */
} head_builder;

/* ---- files.c --------------------------------------------------------------------------------- */

/* What a folder or a file holds. Whatever cannot be read is no head. */
head_kind head_kind_at(const char *path);
/* Opens `source`, if there is a head. */
void head_open(head_builder *self, const builder *model);
void head_free_source(checkpoint *source, bool is_borrowed);

/* ---- head.c: called by the model's builder, with or without a head --------------------------- */

/* Once the sizes are known. */
void head_prepare(builder *model);
/* The residual stream is the input of that layer. */
void head_tap(builder *model, int32_t layer);
/* While it still has every row. `norm` is the final one. */
void head_keep_hidden(builder *model, op_norm norm);
/* After the family: builds a head that serves any family, and then checks that there is one. */
void head_build(builder *model);
/* After all other passes: adds PART_FILL, and measures the cost. */
void head_finish(head_builder *self, program *code);

/* ---- head.c: steps that heads share ---------------------------------------------------------- */

/* A builder of the head's own weights. It has the model's sizes until it reads others. */
builder head_start(builder *model);
/* Starts PART_DRAFT with a buffer of [the token's embedding | the recalled state]. */
view head_join(builder *build, op embed);
/* Reads a list of layers, to each of which `offset` is added. */
void head_read_taps(head_builder *self, const builder *model, config section, const char *key,
                    int32_t offset);
void head_copy(builder *build, view input, view output);
/* Refuses a size that is not the model's. */
void head_expect(builder *build, const char *what, int32_t own, int32_t models);
/* Ends the part: with the head's own matrix and any "d2t", or with the model's. */
void head_sample_own(builder *build, view hidden, const char *module, int32_t rows);
void head_sample_shared(builder *build, view hidden);

/* ---- The kinds ------------------------------------------------------------------------------- */

/* Whether the files have an MTP layer, for a model of so many layers; if so, sets `names`. */
bool mtp_find(head_builder *self, checkpoint *source, int32_t layers);
/* For a family, after build_head. If there is an MTP layer, starts it in `own`; the family then
 * builds a layer there, and ends it. `gain_offset` is that of its original checkpoints. */
bool mtp_begin(builder *model, builder *own, float gain_offset);
void mtp_end(builder *build);

void eagle3_read_taps(head_builder *self, const builder *model);
void eagle3_build(builder *model);
void dflash_read_taps(head_builder *self, const builder *model);
void dflash_build(builder *model);

/* fill.c: inserts what PART_DRAFT needs for its KV_WRITEs as PART_FILL. */
void head_add_fill(const head_builder *self, program *code);
