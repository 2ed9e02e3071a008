/* What a person means by a model's name, beyond the names that the library takes. */
#pragma once

#include "base/error.h"

/* The id of the one listed model that has this name after its owner's; or else the name as it is.
 * Valid as long as the program runs. */
const char *model_names_complete(const char *name);

/* Adds the listed models that the name is near to an error that says that it was not found. */
void model_names_suggest(const char *name, ingle_error *error);

/* Whether a word is plainly a model's name. It does not ask the hub. */
bool model_names_is_plain(const char *word);

typedef enum word_meaning { WORD_PROMPT, WORD_MODEL, WORD_UNCLEAR } word_meaning;

/* Whether the first word of `ingle run` is its model. Of OWNER/NAME it may ask the hub. The error
 * says why a word is unclear. */
word_meaning model_names_judge(const char *word, ingle_error *error);
