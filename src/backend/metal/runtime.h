/* Objective-C's runtime and Apple's frameworks, opened at run time and called from C. The tests
 * compare the two lists below with Apple's metal-cpp headers, whose names the classes have. */
#pragma once

#include "base/error.h"

typedef struct apple_object *object;

typedef struct metal_size {
    uint64_t width, height, depth;
} metal_size;

enum {
    APPLE_UTF8_STRING_ENCODING = 4,
    APPLE_GPU_FAMILY_APPLE7 = 1007,
    APPLE_RESOURCE_STORAGE_MODE_SHARED = 0,
    APPLE_LANGUAGE_VERSION2_4 = 131076,
    APPLE_DATA_TYPE_UINT = 33,
    APPLE_COMMAND_BUFFER_STATUS_COMPLETED = 4,
};

/* Our name, the receiver (+ for a class itself), the selector, the result and the arguments. */
#define APPLE_MESSAGES(X)                                                                       \
    X(alloc, "+Object", "alloc", object)                                                        \
    X(init, "Object", "init", object)                                                           \
    X(retain, "Object", "retain", object)                                                       \
    X(release, "Object", "release", void)                                                       \
    X(drain, "AutoreleasePool", "drain", void)                                                  \
    X(string, "+String", "stringWithCString:encoding:", object, const char *, uint64_t)         \
    X(text, "String", "UTF8String", const char *)                                               \
    X(description, "Error", "localizedDescription", object)                                     \
    X(count, "Array", "count", uint64_t)                                                        \
    X(item, "Array", "objectAtIndex:", object, uint64_t)                                        \
    X(process, "+ProcessInfo", "processInfo", object)                                           \
    X(system_version, "ProcessInfo", "operatingSystemVersionString", object)                    \
    X(name, "Device", "name", object)                                                           \
    X(supports, "Device", "supportsFamily:", bool, int64_t)                                     \
    X(working_set, "Device", "recommendedMaxWorkingSetSize", uint64_t)                          \
    X(buffer_limit, "Device", "maxBufferLength", uint64_t)                                      \
    X(new_queue, "Device", "newCommandQueue", object)                                           \
    X(new_buffer, "Device", "newBufferWithLength:options:", object, uint64_t, uint64_t)         \
    X(new_wrapper, "Device", "newBufferWithBytesNoCopy:length:options:deallocator:", object,    \
      const void *, uint64_t, uint64_t, void *)                                                 \
    X(new_library, "Device", "newLibraryWithSource:options:error:", object, object, object,     \
      object *)                                                                                 \
    X(new_pipeline, "Device", "newComputePipelineStateWithFunction:error:", object, object,     \
      object *)                                                                                 \
    X(contents, "Buffer", "contents", void *)                                                   \
    X(set_fast_math, "CompileOptions", "setFastMathEnabled:", void, bool)                       \
    X(set_language, "CompileOptions", "setLanguageVersion:", void, uint64_t)                    \
    X(set_constant, "FunctionConstantValues", "setConstantValue:type:atIndex:", void,           \
      const void *, uint64_t, uint64_t)                                                         \
    X(new_function, "Library", "newFunctionWithName:constantValues:error:", object, object,     \
      object, object *)                                                                         \
    X(thread_limit, "ComputePipelineState", "maxTotalThreadsPerThreadgroup", uint64_t)          \
    X(lanes, "ComputePipelineState", "threadExecutionWidth", uint64_t)                          \
    X(static_memory, "ComputePipelineState", "staticThreadgroupMemoryLength", uint64_t)         \
    X(commands, "CommandQueue", "commandBuffer", object)                                        \
    X(encoder, "CommandBuffer", "computeCommandEncoder", object)                                \
    X(commit, "CommandBuffer", "commit", void)                                                  \
    X(wait, "CommandBuffer", "waitUntilCompleted", void)                                        \
    X(status, "CommandBuffer", "status", uint64_t)                                              \
    X(error, "CommandBuffer", "error", object)                                                  \
    X(set_pipeline, "ComputeCommandEncoder", "setComputePipelineState:", void, object)          \
    X(set_buffer, "ComputeCommandEncoder", "setBuffer:offset:atIndex:", void, object, uint64_t, \
      uint64_t)                                                                                 \
    X(set_bytes, "ComputeCommandEncoder", "setBytes:length:atIndex:", void, const void *,       \
      uint64_t, uint64_t)                                                                       \
    X(set_room, "ComputeCommandEncoder", "setThreadgroupMemoryLength:atIndex:", void, uint64_t, \
      uint64_t)                                                                                 \
    X(dispatch, "ComputeCommandEncoder", "dispatchThreadgroups:threadsPerThreadgroup:", void,   \
      metal_size, metal_size)                                                                   \
    X(end_encoding, "ComputeCommandEncoder", "endEncoding", void)

typedef struct apple {
    object (*copy_all_devices)(void);
    object pool_class, string_class, process_class, options_class, constants_class;
    /* On arm64, objc_msgSend must be called with the method's own prototype. */
#define APPLE_FIELD(name, receiver, spelling, result, ...)   \
    struct {                                                 \
        result (*send)(object, const void *, ##__VA_ARGS__); \
        const void *selector;                                \
    } name##_message;
    APPLE_MESSAGES(APPLE_FIELD)
#undef APPLE_FIELD
} apple;

#define SEND(api, receiver, name, ...) \
    (api)->name##_message.send(receiver, (api)->name##_message.selector, ##__VA_ARGS__)

bool apple_is_installed(void);
/* Fails with INGLE_ERROR_NOT_FOUND where there is no Metal. The libraries stay open. */
bool apple_load(apple *api, ingle_error *error);

/* The caller releases it, or drains it if it is a pool. */
object apple_new(const apple *api, object class);
/* Takes NULL. */
void apple_release(const apple *api, object owned);

/* What these return lasts until the thread's pool is drained. They take NULL objects. */
object apple_string(const apple *api, const char *text);
const char *apple_text(const apple *api, object string);
const char *apple_reason(const apple *api, object error);
