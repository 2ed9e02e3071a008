#pragma once

#include "checkpoint/lora/adapter.h"

/* Sorts the tensors into modules and wholes, and reads the modules' values. All but `down` go into
 * `memory`. */
void adapter_read_tensors(lora_adapter *self, arena *memory);
