/* tokenizer.json's regular expressions are Oniguruma's or Rust's, and we run them on PCRE2. */
#pragma once

#include "base/buffer.h"
#include "tokenizer/settings.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

enum { REGEX_TRANSLATE_MAX_BYTES = 16384 };

typedef enum regex_dialect { DIALECT_ONIGURUMA, DIALECT_RUST } regex_dialect;

/* Compiles the expression with its dialect's meaning, or refuses what it cannot give that meaning.
 */
pcre2_code *regex_translate(slice expression, regex_dialect syntax, ingle_error *error);
