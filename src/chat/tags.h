/* Reads arguments whose keys and bare values lie between tags, as in `<parameter=k>v</parameter>`.
 */
#pragma once

#include "chat/call.h"

/* Takes a key and its tags, if one comes next, and begins its member. */
match_result tags_take_key(call_reader *call, matcher *in);
/* Reads on in the value. MATCH_YES once it has ended. */
match_result tags_take_value(call_reader *call, matcher *in);
