/* What the names of GGUF files tell: which are models, of which parts, in which quantization.
 * A name may have folders before it. Letter case counts for nothing in a tag. */
#pragma once

#include "base/file.h"

typedef struct gguf_name {
    size_t stem_size; /* without "-00001-of-00004.gguf" */
    int part, parts;
} gguf_name;

/* False unless it ends in ".gguf". It is then one part, and all stem. */
bool gguf_name_read(const char *name, gguf_name *read);
/* The name of a part of the same model, from 1 (free); or NULL. */
char *gguf_name_of_part(const char *name, int part);
/* Finds the quantization in a name, such as "UD-Q4_K_XL". Returns its size, or 0. */
size_t gguf_name_find_tag(const char *name, size_t *start);

/* Leaves the first part of each model, and no projector, importance matrix or drafter. */
void gguf_names_keep_models(file_list *names);
/* The models in a folder, and in those up to `depth` below it that can be read. */
bool gguf_names_list(const char *folder, int depth, file_list *models, ingle_error *error);
/* The same for all GGUF files, in no order. */
bool gguf_names_list_all(const char *folder, int depth, file_list *files, ingle_error *error);

typedef enum gguf_match {
    GGUF_NO_MATCH,
    GGUF_MATCHES_WORD, /* as Q4_K_M does UD-Q4_K_M; or, with no tag, as the default */
    GGUF_MATCHES_TAG,
    GGUF_MATCHES_FILE,
    GGUF_MATCHES_PATH,
} gguf_match;

typedef struct gguf_choice {
    gguf_match match;
    size_t index;
    bool is_ambiguous; /* then there is no match */
} gguf_choice;

/* An empty tag chooses Q4_K_M, or else Q8_0, or else the first. */
gguf_choice gguf_names_choose(const file_list *models, const char *tag);

typedef struct gguf_tag {
    char text[256];
} gguf_tag;

/* The plainest tag that chooses one of them. */
gguf_tag gguf_names_tag(const file_list *models, size_t index);

/* Explains why a tag chose none, and lists the choices. `measure` gives a model's bytes, or 0. */
bool gguf_names_refuse(const file_list *models, const char *tag, const char *holder,
                       uint64_t (*measure)(void *user, const char *name), void *user,
                       ingle_error *error);
