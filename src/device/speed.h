/* A brief benchmark of a back end, without the engine. */
#pragma once

#include "device/self_test.h"

/* Fills in the report's two speeds. */
bool speed_measure(const char *name, stage_listener listener, ingle_device_report *report,
                   ingle_error *error);
