#pragma once

#include "ingle.h"

/* Of a folder or a GGUF file, from its settings alone. One that cannot be read generates. */
ingle_purpose api_read_purpose(const char *path);
