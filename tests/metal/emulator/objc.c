/* A stand-in for Objective-C's runtime and the little of Foundation that ingle uses. It is stricter
 * than they are: whatever would throw, leak or be undefined ends the process with a message. */
#include "objects.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_OBJECTS = 1 << 24, MAX_ARGUMENTS = 6, MAX_SELECTORS = 256, SELECTOR_BYTES = 128 };
enum { UTF8_ENCODING = 4 };

typedef struct pool {
    object *outer, **held;
    size_t count;
} pool;

tally totals;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static object *objects;
static size_t object_count;
static char selectors[MAX_SELECTORS][SELECTOR_BYTES];
static const char *sending;
static _Thread_local object *innermost_pool;

static object classes[] = {
    {"+AutoreleasePool", 1},        {"+String", 1}, {"+ProcessInfo", 1}, {"+CompileOptions", 1},
    {"+FunctionConstantValues", 1},
};
static const char *const class_names[] = {"NSAutoreleasePool", "NSString", "NSProcessInfo",
                                          "MTLCompileOptions", "MTLFunctionConstantValues"};
enum { CLASS_COUNT = sizeof classes / sizeof *classes };

const char *setting_text(const char *name, const char *usual) {
    char variable[64];
    snprintf(variable, sizeof variable, "FAKE_METAL_%s", name);
    const char *text = getenv(variable);
    return text && *text ? text : usual;
}

uint64_t setting(const char *name, uint64_t usual) {
    const char *text = setting_text(name, NULL);
    return text ? strtoull(text, NULL, 10) : usual;
}

bool must_fail(void) {
    static long seen;
    const char *plan = setting_text("FAIL", "");
    size_t length = strlen(sending);
    return strncmp(plan, sending, length) == 0 && plan[length] == ' ' &&
           seen++ >= strtol(plan + length, NULL, 10);
}

object *object_new(const char *class, size_t state_bytes) {
    if (!objects)
        objects = pages_reserve(MAX_OBJECTS * sizeof *objects);
    if (object_count == MAX_OBJECTS)
        emulator_fault("too many objects");
    if (++totals.objects > totals.most_objects)
        totals.most_objects = totals.objects;
    objects[object_count] = (object){class, 1, calloc(1, state_bytes + 1)};
    return &objects[object_count++];
}

object *object_retain(object *self) {
    self->references++;
    return self;
}

void object_release(object *self) {
    if (self->references <= 0)
        emulator_fault("a %s was released once too often", self->class);
    if (--self->references)
        return;
    if (self->destroy)
        self->destroy(self);
    free(self->state);
    totals.objects--;
}

object *object_autorelease(object *self) {
    if (!innermost_pool)
        emulator_fault("a leak: %s autoreleases a %s, and this thread has no pool", sending,
                       self->class);
    pool *open = innermost_pool->state;
    object **held = realloc(open->held, (open->count + 1) * sizeof *held);
    if (!held)
        emulator_fault("out of memory");
    open->held = held;
    return held[open->count++] = self;
}

static object *with_text(const char *class, const char *text) {
    object *self = object_new(class, strlen(text));
    memcpy(self->state, text, strlen(text) + 1);
    return object_autorelease(self);
}

object *string_new(const char *text) {
    return with_text("String", text);
}

object *error_new(const char *text) {
    return with_text("Error", text);
}

static void release_item(object *self) {
    if (*(object **)self->state)
        object_release(*(object **)self->state);
}

object *array_new(object *item) {
    object *self = object_new("Array", sizeof item);
    *(object **)self->state = item;
    self->destroy = release_item;
    return self;
}

/* The state of what has been allocated and not initialized is the class that it will have. */
METHOD(allocate) {
    object *blank = object_new("Uninitialized", sizeof self);
    *(object **)blank->state = self;
    return OBJECT(blank);
}

METHOD(initialize) {
    if (strcmp(self->class, "Uninitialized") != 0)
        emulator_fault("a %s is initialized twice", self->class);
    const char *class = (*(object **)self->state)->class + 1;
    object_release(self);
    object *made = object_new(class, 4096); /* room for any of their states */
    if (strcmp(class, "AutoreleasePool") == 0) {
        ((pool *)made->state)->outer = innermost_pool;
        innermost_pool = made;
    }
    return OBJECT(made);
}

METHOD(retain) {
    return OBJECT(object_retain(self));
}

METHOD(release) {
    object_release(self);
    return NOTHING;
}

METHOD(drain) {
    if (self != innermost_pool)
        emulator_fault("a pool is drained that is not this thread's innermost");
    pool *open = self->state;
    while (open->count)
        object_release(open->held[--open->count]);
    free(open->held);
    innermost_pool = open->outer;
    object_release(self);
    return NOTHING;
}

METHOD(make_string) {
    if (arguments[1].number != UTF8_ENCODING)
        emulator_fault("a string's encoding is not UTF-8");
    return OBJECT(string_new(arguments[0].text));
}

METHOD(text_of) {
    return (argument){.text = self->state};
}

METHOD(describe) {
    return OBJECT(string_new(self->state));
}

METHOD(count) {
    return NUMBER(*(object **)self->state != NULL);
}

METHOD(item_at) {
    if (arguments[0].number >= count(self, NULL).number)
        emulator_fault("an index is beyond its array");
    return OBJECT(*(object **)self->state);
}

METHOD(process_info) {
    return OBJECT(object_autorelease(object_new("ProcessInfo", 0)));
}

METHOD(system_version) {
    return OBJECT(string_new(setting_text("SYSTEM", "Version 0.0 (Build Stand-in)")));
}

static const method foundation_methods[] = {
    {"+Object", "alloc", "", allocate},
    {"Object", "init", "", initialize},
    {"Object", "retain", "", retain},
    {"Object", "release", "", release},
    {"AutoreleasePool", "drain", "", drain},
    {"+String", "stringWithCString:encoding:", "text number", make_string},
    {"String", "UTF8String", "", text_of},
    {"Error", "localizedDescription", "", describe},
    {"Array", "count", "", count},
    {"Array", "objectAtIndex:", "number", item_at},
    {"+ProcessInfo", "processInfo", "", process_info},
    {"ProcessInfo", "operatingSystemVersionString", "", system_version},
    {0},
};

static const method *find_method(const object *self, const char *selector) {
    const method *const tables[] = {foundation_methods, metal_methods, command_methods};
    const char *root = self->class[0] == '+' ? "+Object" : "Object";
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        for (const method *known = tables[i]; known->class; known++)
            if (strcmp(known->selector, selector) == 0 &&
                (strcmp(known->class, self->class) == 0 || strcmp(known->class, root) == 0))
                return known;
    emulator_fault("unrecognized selector %s sent to a %s", selector, self->class);
}

static bool is_among(const void *pointer, const void *array, size_t length, size_t item_bytes) {
    uintptr_t offset = (uintptr_t)pointer - (uintptr_t)array;
    return offset < length * item_bytes && offset % item_bytes == 0;
}

static bool is_object(const void *pointer) {
    return is_among(pointer, objects, object_count, sizeof *objects) ||
           is_among(pointer, classes, CLASS_COUNT, sizeof *classes);
}

/* Registers carry no types, so this goes by the value: addresses are large and numbers are not. */
static bool is_of_kind(const argument *value, const char *kind) {
    const uint64_t addresses = UINT64_C(1) << 40;
    if (strcmp(kind, "size") == 0)
        return (value->size[0] | value->size[1] | value->size[2]) <= UINT32_MAX;
    if (strcmp(kind, "number") == 0)
        return value->number < addresses;
    if (strcmp(kind, "bool") == 0)
        return (uint8_t)value->number <= 1;
    if (strcmp(kind, "block") == 0)
        return !value->pointer;
    if (kind[0] >= 'a')
        return value->number >= addresses && !is_object(value->pointer);
    return is_object(value->pointer) && value->object->references > 0 &&
           strcmp(value->object->class, kind) == 0;
}

static void read_arguments(const method *known, va_list list, argument *arguments) {
    typedef struct size {
        uint64_t sides[3];
    } size;
    const char *kinds = known->kinds;
    for (int i = 0; *kinds; i++) {
        char kind[32];
        size_t length = strcspn(kinds, " ");
        snprintf(kind, sizeof kind, "%.*s", (int)length, kinds);
        kinds += length + (kinds[length] == ' ');
        if (strcmp(kind, "size") == 0) {
            size value = va_arg(list, size);
            memcpy(arguments[i].size, value.sides, sizeof value);
        } else {
            arguments[i].number = va_arg(list, uint64_t);
        }
        if (!is_of_kind(&arguments[i], kind))
            emulator_fault("argument %d of %s is not of the kind %s", i + 1, known->selector, kind);
    }
}

/* On x86-64, variable arguments lie where those of a typed call do. */
EMULATOR_API uint64_t objc_msgSend(object *self, const char *selector, ...) {
    pthread_mutex_lock(&lock);
    if (!is_among(selector, selectors, MAX_SELECTORS, SELECTOR_BYTES))
        emulator_fault("a message's selector did not come from sel_registerName");
    if (!is_object(self) || self->references <= 0)
        emulator_fault("%s is sent to %s", selector,
                       is_object(self) ? "an object that was freed" : "what is not an object");
    const method *known = find_method(self, selector);
    argument arguments[MAX_ARGUMENTS];
    va_list list;
    va_start(list, selector);
    read_arguments(known, list, arguments);
    va_end(list);
    sending = selector;
    uint64_t result = known->run(self, arguments).number;
    pthread_mutex_unlock(&lock);
    return result;
}

/* FAKE_METAL_MISSPELL names a selector that loses its first letter, as if the caller had erred. */
EMULATOR_API const char *sel_registerName(const char *name) {
    name += strcmp(name, setting_text("MISSPELL", "")) == 0;
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < MAX_SELECTORS - 1 && selectors[i][0] && strcmp(selectors[i], name) != 0)
        i++;
    snprintf(selectors[i], SELECTOR_BYTES, "%s", name);
    pthread_mutex_unlock(&lock);
    return selectors[i];
}

EMULATOR_API object *objc_lookUpClass(const char *name) {
    for (size_t i = 0; i < CLASS_COUNT; i++)
        if (strcmp(class_names[i], name) == 0)
            return &classes[i];
    return NULL;
}

__attribute__((destructor)) static void report(void) {
    for (size_t i = 0; i < object_count; i++)
        if (objects[i].references > 0)
            emulator_fault("a leak: a %s was never released", objects[i].class);
    const char *path = setting_text("REPORT", NULL);
    FILE *file = path ? fopen(path, "w") : NULL;
    if (!file)
        return;
    fprintf(file,
            "{\"most_objects\": %" PRIu64 ", \"commits\": %" PRIu64 ", \"dispatches\": %" PRIu64
            ", \"most_bytes\": %" PRIu64 ", \"wrapped_bytes\": %" PRIu64 "}\n",
            totals.most_objects, totals.commits, totals.dispatches, totals.most_bytes,
            totals.wrapped_bytes);
    fclose(file);
}
