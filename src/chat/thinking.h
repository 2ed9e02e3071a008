/* Whether and how hard a model is to think, said in the variables that its template takes. */
#pragma once

#include "base/json.h"

typedef struct thinking_caps {
    bool is_mentioned;                     /* the template uses one of the variables */
    const struct thinking_switch *control; /* the variable that turns thinking on, or NULL */
    bool refuses_on, refuses_off;          /* as the control's setting */
    unsigned efforts;                      /* a bit for each that it takes, from "none" upwards */
    bool prints_any_effort;
    bool rests_by_default; /* with no effort, the prompt is that of "none" */
} thinking_caps;

struct prober;
void thinking_learn(struct prober *probe, const char *source, thinking_caps *caps);

/* Sets the switch and the effort in `variables`, which already hold the caller's own. */
bool thinking_set(const thinking_caps *caps, const ingle_conversation *conversation,
                  json_object *variables, bool *is_off, ingle_error *error);
