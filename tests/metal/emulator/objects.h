/* The objects of the stand-in for Objective-C's runtime, Foundation and Metal. */
#pragma once

#include "machine.h"

typedef struct object {
    const char *class; /* as metal-cpp names it; a class itself has a + in front */
    int references;    /* at 0 the object stays, so that a later use is seen */
    void *state;       /* freed with the object */
    void (*destroy)(struct object *self);
} object;

typedef union argument {
    object *object, **error;
    uint64_t number;
    void *pointer;
    const char *text;
    uint64_t size[3];
} argument;

typedef struct method {
    const char *class, *selector;
    /* Of the arguments, with spaces between: a class, or number, bool, pointer, text, size, error,
     * or block, which must be nil. */
    const char *kinds;
    argument (*run)(object *self, const argument *arguments);
} method;

#define METHOD(name) static argument name(object *self, const argument *arguments)
#define NOTHING ((argument){0})
#define NUMBER(value) ((argument){.number = (value)})
#define OBJECT(value) ((argument){.object = (value)})

extern const method metal_methods[], command_methods[];

object *object_new(const char *class, size_t state_bytes);
object *object_retain(object *self);
void object_release(object *self);
object *object_autorelease(object *self);
/* These two are autoreleased. */
object *string_new(const char *text);
object *error_new(const char *text);
/* Takes over the reference to `item`, which may be NULL. */
object *array_new(object *item);

/* The environment variable FAKE_METAL_<name>. */
const char *setting_text(const char *name, const char *usual);
uint64_t setting(const char *name, uint64_t usual);
/* Whether FAKE_METAL_FAIL, a selector and how many of its messages succeed, says to fail now. */
bool must_fail(void);

/* Written to the file FAKE_METAL_REPORT at exit. */
typedef struct tally {
    uint64_t objects, most_objects, commits, dispatches;
    uint64_t bytes, most_bytes, wrapped_bytes;
} tally;
extern tally totals;

/* A library's state, and that of a function or a pipeline. */
enum { MAX_CONSTANTS = 64 };
typedef struct code {
    const emulated_kernel *kernels;
    const emulated_constant *constants;
    uint32_t values[MAX_CONSTANTS]; /* in the order of `constants` */
} code;

uint64_t thread_limit(void);
size_t static_threadgroup_bytes(const emulated_kernel *kernel);
