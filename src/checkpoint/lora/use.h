#pragma once

/* What becomes of adapters. To merge takes one, with no name. */
typedef enum lora_use {
    LORA_RUN,   /* as LORA ops */
    LORA_MERGE, /* the matrices that it changes become floats, as do any that need rounding anew */
    LORA_MERGE_TO_FLOATS, /* all of them do */
    LORA_MERGE_ENCODER,   /* in a vision encoder, the matrices that it changes do */
} lora_use;
