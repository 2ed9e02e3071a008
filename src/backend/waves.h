/* Cuts a long step into runs of rows that follow one another through a line of devices, so that
 * those work at once. A wave has no outputs. */
#pragma once

#include "program/step.h"

enum { MOST_WAVES = 8, LEAST_WAVE_ROWS = 512 };

/* Whether a program gives the same rows in waves. */
bool waves_suit(const program *code);

/* Writes the row at which each wave begins, and then the count of rows. Returns how many waves. */
int32_t waves_plan(const step *batch, bool has_states, int32_t starts[MOST_WAVES + 1]);

/* Rows `first` to `end` - 1 as a step, less its ports. Its sequences and its saves, if the step has
 * any, are written to the arrays, which are as long as the step's. */
step waves_cut(const step *batch, bool has_states, int32_t first, int32_t end,
               step_sequence *sequences, int32_t *saves);
