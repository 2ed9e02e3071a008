/* Inside a chat_format: what format.c loads, template_caps.c learns, and the rest use. */
#pragma once

#include "chat/message.h"
#include "chat/thinking.h"
#include "chat/tools.h"
#include "template/template.h"

typedef enum chat_arguments {
    CHAT_ARGUMENTS_EITHER,
    CHAT_ARGUMENTS_OBJECT,
    CHAT_ARGUMENTS_STRING,
} chat_arguments;

/* What stands for the content of a turn that has only calls. */
typedef enum chat_blank {
    CHAT_BLANK_ABSENT,
    CHAT_BLANK_STRING,
    CHAT_BLANK_NULL,
    CHAT_BLANK_COUNT,
} chat_blank;

enum { CHAT_SYSTEM = 1, CHAT_USER = 2, CHAT_ASSISTANT = 4, CHAT_TOOL = 8, CHAT_ANY_ROLE = 15 };

/* What a template can take. */
typedef struct template_caps {
    bool needs_tools; /* to render at all */
    bool needs_parts; /* content that is a string is lost */
    bool knows_developer;
    bool shows_system;           /* at the start */
    bool system_needs_user_last; /* or it is left out */
    bool shows_late_system;      /* anywhere else */
    bool repeats_user;           /* two user turns may be neighbours */
    bool repeats_assistant;
    bool needs_user; /* somewhere */
    bool takes_lone_system;
    bool needs_user_first;
    bool tools_need_user_first;
    bool needs_user_last;      /* it opens no turn after the assistant's */
    unsigned reads_parts;      /* the roles whose content may be a list of text parts */
    bool copies_schemas;       /* of parameters: whole, with their definitions */
    bool copies_combined_root; /* also where `parameters` itself is a $ref, say */
    bool describes_parameters;
    bool hides_keyword_names; /* it leaves out a parameter that is named "type", say */
    bool shows_calls;
    bool refuses_calls; /* it fails on them, rather than leave them out */
    bool shows_results;
    bool shows_lone_result;         /* one that follows no call */
    bool needs_results;             /* after calls, to go on */
    bool refuses_user_after_result; /* before the assistant has answered */
    bool needs_short_ids;           /* of calls: nine letters and digits */
    bool names_by_id;               /* a call's id is all that tells its tool */
    /* How a call begins, if text beside it would be lost or put after its result; else empty. */
    char call_start[16];
    /* Harmony: text beside a call is taken for reasoning, and dropped once an answer follows. */
    bool forgets_preambles;
    chat_blank blank;
    chat_arguments arguments;
    /* These are acted on only if calls are parsed, and the last only if reasoning is. */
    bool hides_tools;
    bool loses_calls_beside_text;
    bool takes_one_call;             /* in a turn */
    bool refuses_text_and_reasoning; /* together, beside a call */
    bool reasoning_in_parts;         /* of the content, rather than in a field */
} template_caps;

typedef struct chat_template {
    template_tree *tree; /* NULL if there is none, or if it is at fault */
    ingle_error fault;   /* reported when the template is used, since raw prompts need none */
    template_caps caps;
    thinking_caps thinking;
} chat_template;

enum { CHAT_DEFAULT, CHAT_TOOL_USE, CHAT_TEMPLATE_COUNT };

struct chat_format {
    chat_template templates[CHAT_TEMPLATE_COUNT];
    buffer source;   /* see chat_format_source */
    buffer tokens;   /* for each special token, its variable and its text, each ending in NUL */
    buffer preamble; /* empty, or a JSON array of the messages that come first */
    chat_syntax syntax;
    bool can_think;
};

/* A new object of what every render is given: the special tokens, and the defaults of `tools`,
 * `documents` and `add_generation_prompt`. NULL if memory runs out. */
json_object *chat_variables(const chat_format *format);

/* Fills template->caps by rendering small conversations, and adds to format->source what the
 * template wrote around them. */
bool template_caps_learn(chat_format *format, chat_template *template, const char *source,
                         ingle_error *error);

/* Follows the text of a message that is to be continued, to show where the prompt must end. */
#define CHAT_CUT_MARK "INGLE_ANSWER_GOES_ON"

/* Makes a turn's content a list if the template needs that, and marks who wrote what. */
bool chat_turn_finish(json_object *turn, const template_caps *caps, ingle_error *error);

struct chat_media;

/* Checks the conversation's messages, and sets `messages` in `variables` to them, in the form that
 * the template takes and marked with their origins. `tools` may be NULL. */
bool chat_messages_prepare(const ingle_conversation *conversation, const buffer *preamble,
                           const json_object *tools, const template_caps *caps, tool_writer *writer,
                           struct chat_media *media, json_object *variables, ingle_error *error);
/* Its stages, in order. Each changes the checked messages as it goes. The last describes `tools` in
 * the turns, unless that is NULL. */
bool chat_calls_prepare(json_object *message, const template_caps *caps, ingle_error *error);
bool chat_ids_fit(json_object *messages, const template_caps *caps, ingle_error *error);
bool chat_history_mend(json_object *messages, const template_caps *caps, const tool_writer *writer,
                       bool opens_turn, json_object *mended, ingle_error *error);
bool chat_turns_arrange(json_object *messages, const json_object *tools, const template_caps *caps,
                        tool_writer *writer, json_object *turns, ingle_error *error);

/* Rewrites each parameter of which the template would not show the structure. */
bool chat_parameters_fit(const chat_format *format, const chat_template *template,
                         const tool_writer *writer, json_object *tools, ingle_error *error);
/* Makes the tools, which may be NULL, plainer until the template no longer fails on them. */
bool chat_parameters_mend(const chat_format *format, const chat_template *template,
                          json_object *tools, bool *changed, ingle_error *error);
