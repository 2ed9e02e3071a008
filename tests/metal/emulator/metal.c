/* The stand-in for Metal's device, buffers, libraries and pipelines. By default it has the limits
 * of a Mac with 16 GB: a working set of two thirds of that, and buffers of half. */
#include "objects.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MEMORY (UINT64_C(16) << 30)

enum { FAMILY_APPLE1 = 1001, TYPE_FLOAT = 3, TYPE_UINT = 33, LANGUAGE_2_3 = 0x20003 };

typedef struct compile_options {
    bool exact_math;
    uint64_t language;
} compile_options;

typedef struct constant_values {
    uint32_t values[MAX_CONSTANTS];
    uint64_t types[MAX_CONSTANTS]; /* 0: not set */
} constant_values;

EMULATOR_API object *MTLCopyAllDevices(void) {
    return array_new(setting("DEVICES", 1) ? object_new("Device", 0) : NULL);
}

METHOD(device_name) {
    return OBJECT(string_new("Emulated GPU"));
}

METHOD(supports_family) {
    return NUMBER(arguments[0].number - FAMILY_APPLE1 < setting("FAMILY", 7));
}

METHOD(working_set) {
    return NUMBER(setting("WORKING_SET", MEMORY / 3 * 2));
}

METHOD(buffer_limit) {
    return NUMBER(setting("MAX_BUFFER", MEMORY / 2));
}

METHOD(make_queue) {
    return OBJECT(must_fail() ? NULL : object_new("CommandQueue", 0));
}

static void forget_buffer(object *self) {
    region_forget(self->state);
    totals.bytes -= ((region *)self->state)->size;
}

static void free_buffer(object *self) {
    forget_buffer(self);
    pages_release(((region *)self->state)->bytes, ((region *)self->state)->size);
}

/* A Mac would allow more than the working set, and then swap or stop. */
static object *new_buffer(void *bytes, uint64_t size, uint64_t options) {
    if (!size || size > buffer_limit(NULL, NULL).number)
        emulator_fault("a buffer of %zu bytes is empty or exceeds maxBufferLength", (size_t)size);
    if (options)
        emulator_fault("a buffer is not shared and tracked, which is all that is emulated");
    if (must_fail())
        return NULL;
    if ((totals.bytes += size) > working_set(NULL, NULL).number)
        emulator_fault("buffers of %zu bytes exceed the working set", (size_t)totals.bytes);
    if (totals.bytes > totals.most_bytes)
        totals.most_bytes = totals.bytes;
    object *self = object_new("Buffer", sizeof(region));
    *(region *)self->state = (region){bytes ? bytes : pages_reserve(size), size};
    self->destroy = bytes ? forget_buffer : free_buffer;
    return self;
}

METHOD(make_buffer) {
    return OBJECT(new_buffer(NULL, arguments[0].number, arguments[1].number));
}

METHOD(wrap_buffer) {
    if ((arguments[0].number | arguments[1].number) % (uint64_t)getpagesize())
        emulator_fault("memory that is wrapped is misaligned: it must be whole pages");
    if (msync(arguments[0].pointer, arguments[1].number, MS_ASYNC) != 0)
        emulator_fault("memory that is wrapped is not all mapped");
    object *made = new_buffer(arguments[0].pointer, arguments[1].number, arguments[2].number);
    totals.wrapped_bytes += made ? arguments[1].number : 0;
    return OBJECT(made);
}

METHOD(contents) {
    return (argument){.pointer = ((region *)self->state)->bytes};
}

METHOD(set_fast_math) {
    ((compile_options *)self->state)->exact_math = !(uint8_t)arguments[0].number;
    return NOTHING;
}

METHOD(set_language) {
    ((compile_options *)self->state)->language = arguments[0].number;
    return NOTHING;
}

static argument fail(argument error, const char *text) {
    *error.error = error_new(text);
    return NOTHING;
}

/* FAKE_METAL_COMPILER reads the source, and prints a shared object's path or else its errors. */
static bool compile(const char *source, char *said, size_t room) {
    const char *compiler = setting_text("COMPILER", NULL);
    FILE *input = tmpfile();
    if (!compiler || !input || fputs(source, input) < 0 || fflush(input) != 0)
        emulator_fault("FAKE_METAL_COMPILER is not set, or there is no room for its input");
    snprintf(said, room, "%s </dev/fd/%d 2>&1", compiler, fileno(input));
    FILE *output = popen(said, "r"); /* NOLINT(cert-env33-c): the test's own command */
    if (!output)
        emulator_fault("cannot run %s", compiler);
    said[fread(said, 1, room - 1, output)] = 0;
    fclose(input);
    return pclose(output) == 0;
}

METHOD(make_library) {
    const compile_options *options = arguments[1].object->state;
    if (!options->exact_math)
        emulator_fault("fast math is on, and what it does to infinities is not emulated");
    if (options->language < LANGUAGE_2_3)
        emulator_fault("simdgroup matrices need version 2.3 of the language");
    char said[16384];
    if (!compile(arguments[0].object->state, said, sizeof said))
        return fail(arguments[2], said);
    void *image = dlopen(said, RTLD_NOW | RTLD_LOCAL);
    if (!image)
        emulator_fault("%s", dlerror());
    object *made = object_new("Library", sizeof(code));
    *(code *)made->state =
        (code){dlsym(image, "emulated_kernels"), dlsym(image, "emulated_constants")};
    return OBJECT(made);
}

METHOD(set_constant) {
    constant_values *set = self->state;
    uint64_t type = arguments[1].number, index = arguments[2].number;
    if (index >= MAX_CONSTANTS || (type != TYPE_UINT && type != TYPE_FLOAT))
        emulator_fault("a function constant's index or type is not emulated");
    memcpy(&set->values[index], arguments[0].pointer, sizeof *set->values);
    set->types[index] = type;
    return NOTHING;
}

/* Metal needs the constants that a function can reach. This asks for all. */
METHOD(make_function) {
    code function = *(code *)self->state;
    const constant_values *set = arguments[1].object->state;
    while (function.kernels->name &&
           strcmp(function.kernels->name, arguments[0].object->state) != 0)
        function.kernels++;
    if (!function.kernels->name || must_fail())
        return fail(arguments[2], "the library has no such function");
    for (size_t i = 0; function.constants[i].name; i++) {
        const emulated_constant *constant = &function.constants[i];
        uint64_t type = strcmp(constant->type, "float") == 0 ? TYPE_FLOAT : TYPE_UINT;
        if (constant->index >= MAX_CONSTANTS || set->types[constant->index] != type)
            emulator_fault("the constant %s is not set, or not as its type", constant->name);
        function.values[i] = set->values[constant->index];
    }
    object *made = object_new("Function", sizeof function);
    *(code *)made->state = function;
    return OBJECT(made);
}

size_t static_threadgroup_bytes(const emulated_kernel *kernel) {
    size_t bytes = 0;
    for (const unsigned long *array = kernel->array_bytes; *array; array++)
        bytes += (*array + 15) / 16 * 16;
    return bytes;
}

METHOD(make_pipeline) {
    const code *function = arguments[0].object->state;
    if (static_threadgroup_bytes(function->kernels) > THREADGROUP_MEMORY)
        return fail(arguments[1], "threadgroup memory exceeds the maximum of 32768 bytes");
    if (must_fail())
        return fail(arguments[1], "a planted fault");
    object *made = object_new("ComputePipelineState", sizeof *function);
    *(code *)made->state = *function;
    return OBJECT(made);
}

/* A pipeline's own limit falls as its kernel takes more registers. */
uint64_t thread_limit(void) {
    return setting("THREADS", 256);
}

METHOD(pipeline_threads) {
    return NUMBER(thread_limit());
}

METHOD(pipeline_lanes) {
    return NUMBER(setting("LANES", SIMD_LANES));
}

METHOD(pipeline_memory) {
    return NUMBER(static_threadgroup_bytes(((const code *)self->state)->kernels));
}

const method metal_methods[] = {
    {"Device", "name", "", device_name},
    {"Device", "supportsFamily:", "number", supports_family},
    {"Device", "recommendedMaxWorkingSetSize", "", working_set},
    {"Device", "maxBufferLength", "", buffer_limit},
    {"Device", "newCommandQueue", "", make_queue},
    {"Device", "newBufferWithLength:options:", "number number", make_buffer},
    {"Device", "newBufferWithBytesNoCopy:length:options:deallocator:",
     "pointer number number block", wrap_buffer},
    {"Device", "newLibraryWithSource:options:error:", "String CompileOptions error", make_library},
    {"Device", "newComputePipelineStateWithFunction:error:", "Function error", make_pipeline},
    {"Buffer", "contents", "", contents},
    {"CompileOptions", "setFastMathEnabled:", "bool", set_fast_math},
    {"CompileOptions", "setLanguageVersion:", "number", set_language},
    {"FunctionConstantValues", "setConstantValue:type:atIndex:", "pointer number number",
     set_constant},
    {"Library", "newFunctionWithName:constantValues:error:", "String FunctionConstantValues error",
     make_function},
    {"ComputePipelineState", "maxTotalThreadsPerThreadgroup", "", pipeline_threads},
    {"ComputePipelineState", "threadExecutionWidth", "", pipeline_lanes},
    {"ComputePipelineState", "staticThreadgroupMemoryLength", "", pipeline_memory},
    {0},
};
