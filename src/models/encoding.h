/* The steps that text encoders are made of, beside those of builder.h. Errors are sticky too. */
#pragma once

#include "models/blocks.h"

/* As build_read_sizes, for heads of hidden / heads. Call it first. */
void encoding_read_sizes(builder *build, decoder_sizes defaults, const char *epsilon_key);
/* Gives a setting the value of the one that the family has in its place. */
void encoding_rename(builder *build, const char *key, const char *usual_key);

/* Makes names relative to the first of `roots`, which ends with NULL, that has the tensor `sign`.
 */
void encoding_enter(builder *build, const char *const *roots, const char *sign);
/* Starts the residual stream. */
void encoding_embed(builder *build, const char *module);
/* A whole matrix as floats, for the host. */
float *encoding_read_table(builder *build, const char *module, int32_t rows, int32_t columns);

/* Returns `output`, which may be `input`. */
view encoding_layer_norm(builder *build, view input, view output, const char *module, bool bias);
/* Adds attention to the residual stream. `heads` gives the queries, the keys and the values. */
void encoding_attend(builder *build, view input, op_matmul heads, op_rope rope, op_attend attend,
                     matmul_part output);
/* Ends the program, with the rows that are wanted. */
void encoding_export(builder *build);

/* ---- Classifiers, of any family -------------------------------------------------------------- */

/* Whether config.json is that of a sequence classifier with one label or two. */
bool encoding_classifies(const json_object *settings);
/* Ends the readout with the module that gives the labels' logits, whose name has no root. */
void encoding_add_labels(builder *build, const char *module, bool bias, classifier_input input);
/* Makes names relative to nothing. */
void encoding_leave(builder *build);
