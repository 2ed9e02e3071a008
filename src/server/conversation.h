/* What each protocol of chat is translated into, and the fields that several of them share. */
#pragma once

#include "server/job.h"

typedef enum tool_mode { TOOLS_AUTO, TOOLS_NONE, TOOLS_REQUIRED } tool_mode;

/* Its JSON is in the format of OpenAI's chat. Free with conversation_free. */
typedef struct conversation {
    const char *field; /* of the request, which holds the messages */
    json_object *messages, *tools, *variables;
    ingle_conversation settings; /* all but those three */
    tool_mode mode;
    const char *called_tool; /* or NULL; borrowed */
    json_object *allowed;    /* those of `tools` that may be called; NULL for all */
    bool one_call;
    json_object *listed;      /* the tools that the template is given; if there are none, `tools` */
    buffer custom_names;      /* of a chat request's custom tools, each ending in NUL */
    const char *image_advice; /* NULL, or what follows an error about an image */
} conversation;

void conversation_free(conversation *self);

/* `messages`, `tools` and all else that a chat request gives the template. */
bool conversation_read_chat(conversation *self, job *work, json_object *body);
/* Refuses the fields, of any protocol, that stand for a prompt or a history that we do not hold. */
bool conversation_refuse_state(json_object *body, failure *problem);
/* `chat_template_kwargs`, and each protocol's ways to say how much to think. */
bool conversation_read_thinking(conversation *self, job *work, json_object *body);
/* The effort that `object` holds under `name`. It is a hint, so an unknown one is the default. */
bool conversation_read_effort(conversation *self, job *work, json_object *object, const char *name);
/* `tool_choice` and `parallel_tool_calls`, in either of OpenAI's shapes. Read the tools first. */
bool conversation_read_choice(conversation *self, job *work, json_object *body);

/* Notes the part of the request that a part of `messages` was made from, for errors to name. */
void conversation_trace(json_object *part, json_object *source);
/* Free with ingle_prompt_free. */
ingle_prompt *conversation_render(const conversation *self, job *work);
/* Makes it the job's prompt, and says which calls the answer may hold. */
bool conversation_ask(const conversation *self, job *work);
/* The same for one that has been rendered, or is NULL. Takes it over. */
bool conversation_ask_rendered(const conversation *self, job *work, ingle_prompt *prompt);
/* Writes the reply to a request for its length, which begins with `members`. */
bool conversation_count(const conversation *self, job *work, const char *members);
