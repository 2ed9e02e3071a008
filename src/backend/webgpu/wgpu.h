/* The part of wgpu-native 29's interface that ingle uses, found at run time. Fields that we leave
 * zero have no names of their own. tests/webgpu checks all this against the library's headers. */
#pragma once

#include "base/error.h"

enum { WGPU_RELEASE = 29 };

enum {
    WGPU_SUCCESS = 1,
    WGPU_SPONTANEOUS = 3,
    WGPU_DISCRETE = 1,
    WGPU_INTEGRATED = 2,
    WGPU_SOFTWARE = 3,
    WGPU_ON_VULKAN = 6,
    WGPU_PRIMARY_BACKENDS = 0x2D,
    WGPU_INSTANCE_EXTRAS = 0x30004,
    WGPU_SOURCE_WGSL = 2,
    WGPU_FEATURE_F16 = 0xB,
    WGPU_FEATURE_SUBGROUP = 0x30021,
    WGPU_OUT_OF_MEMORY = 3,
    WGPU_STAGE_COMPUTE = 4,
    WGPU_BIND_UNIFORM = 2,
    WGPU_BIND_WRITTEN = 3,
    WGPU_BIND_READ = 4,
    WGPU_MAP_READ = 1,
    WGPU_USE_MAP_READ = 0x1,
    WGPU_USE_COPY_SOURCE = 0x4,
    WGPU_USE_COPY_TARGET = 0x8,
    WGPU_USE_UNIFORM = 0x40,
    WGPU_USE_STORAGE = 0x80,
};

typedef struct wgpu_string {
    const char *data;
    size_t length;
} wgpu_string;

typedef struct wgpu_chain {
    const void *next;
    uint32_t type;
} wgpu_chain;

/* How every descriptor starts. */
typedef struct wgpu_head {
    const void *next;
    wgpu_string label;
} wgpu_head;

typedef struct wgpu_instance_extras {
    wgpu_chain chain;
    uint64_t backends, flags;
    uint64_t unused[10];
} wgpu_instance_extras;

typedef struct wgpu_instance_descriptor {
    const void *next;
    uint64_t unused[3];
} wgpu_instance_descriptor;

typedef struct wgpu_adapter_info {
    const void *next;
    wgpu_string vendor, architecture, device, description;
    uint32_t backend, type, vendor_id, device_id;
    uint32_t subgroup_sizes[2]; /* which it leaves 0 */
} wgpu_adapter_info;

typedef struct wgpu_limits {
    const void *next;
    uint32_t counts[14];
    uint64_t uniform_bytes, binding_bytes;
    uint32_t alignments[3];
    uint64_t buffer_bytes;
    uint32_t drawing[5];
    uint32_t shared_bytes;
    uint32_t sizes[6];
} wgpu_limits;

typedef struct wgpu_callback {
    const void *next;
    uint32_t mode;
    void (*function)(void);
    void *user[2];
} wgpu_callback;

typedef struct wgpu_device_descriptor {
    wgpu_head head;
    size_t feature_count;
    const uint32_t *features;
    const wgpu_limits *limits;
    wgpu_head queue;
    wgpu_callback on_loss;
    struct {
        const void *next;
        void (*function)(void *const *device, uint32_t type, wgpu_string message, void *, void *);
        void *user[2];
    } on_error;
} wgpu_device_descriptor;

typedef struct wgpu_buffer_descriptor {
    wgpu_head head;
    uint64_t usage, size;
    uint32_t unused;
} wgpu_buffer_descriptor;

typedef struct wgpu_source {
    wgpu_chain chain;
    wgpu_string code;
} wgpu_source;

typedef struct wgpu_layout_entry {
    const void *next;
    uint32_t binding;
    uint64_t stages;
    uint64_t unused[2];
    uint32_t type;
    uint64_t more_unused[9];
} wgpu_layout_entry;

/* Of a bind group's layout, or of a pipeline's. */
typedef struct wgpu_list_descriptor {
    wgpu_head head;
    size_t count;
    const void *items;
    uint32_t unused;
} wgpu_list_descriptor;

typedef struct wgpu_pipeline_descriptor {
    wgpu_head head;
    void *layout;
    const void *next;
    void *module;
    wgpu_string entry;
    uint64_t unused[2];
} wgpu_pipeline_descriptor;

typedef struct wgpu_group_entry {
    const void *next;
    uint32_t binding;
    void *buffer;
    uint64_t offset, size;
    uint64_t unused[2];
} wgpu_group_entry;

typedef struct wgpu_group_descriptor {
    wgpu_head head;
    void *layout;
    size_t count;
    const wgpu_group_entry *entries;
} wgpu_group_descriptor;

/* Each is called wgpu<Name>. Handles are void *. */
#define WGPU_FUNCTIONS(X)                                                                       \
    X(uint32_t, GetVersion, void)                                                               \
    X(void *, CreateInstance, const wgpu_instance_descriptor *)                                 \
    X(size_t, InstanceEnumerateAdapters, void *, const void *, void **)                         \
    X(uint32_t, AdapterGetInfo, void *, wgpu_adapter_info *)                                    \
    X(void, AdapterInfoFreeMembers, wgpu_adapter_info)                                          \
    X(uint32_t, AdapterGetLimits, void *, wgpu_limits *)                                        \
    X(uint32_t, AdapterHasFeature, void *, uint32_t)                                            \
    X(uint64_t, AdapterRequestDevice, void *, const wgpu_device_descriptor *, wgpu_callback)    \
    X(uint32_t, DeviceGetLimits, void *, wgpu_limits *)                                         \
    X(void *, DeviceGetQueue, void *)                                                           \
    X(uint32_t, DevicePoll, void *, uint32_t, const uint64_t *)                                 \
    X(void *, DeviceCreateBuffer, void *, const wgpu_buffer_descriptor *)                       \
    X(void *, DeviceCreateShaderModuleTrusted, void *, const wgpu_head *, uint64_t)             \
    X(void *, DeviceCreateBindGroupLayout, void *, const wgpu_list_descriptor *)                \
    X(void *, DeviceCreatePipelineLayout, void *, const wgpu_list_descriptor *)                 \
    X(void *, DeviceCreateComputePipeline, void *, const wgpu_pipeline_descriptor *)            \
    X(void *, DeviceCreateBindGroup, void *, const wgpu_group_descriptor *)                     \
    X(void *, DeviceCreateCommandEncoder, void *, const void *)                                 \
    X(void *, CommandEncoderBeginComputePass, void *, const void *)                             \
    X(void, CommandEncoderCopyBufferToBuffer, void *, void *, uint64_t, void *, uint64_t,       \
      uint64_t)                                                                                 \
    X(void *, CommandEncoderFinish, void *, const void *)                                       \
    X(void, ComputePassEncoderSetPipeline, void *, void *)                                      \
    X(void, ComputePassEncoderSetBindGroup, void *, uint32_t, void *, size_t, const uint32_t *) \
    X(void, ComputePassEncoderDispatchWorkgroups, void *, uint32_t, uint32_t, uint32_t)         \
    X(void, ComputePassEncoderEnd, void *)                                                      \
    X(void, QueueWriteBuffer, void *, void *, uint64_t, const void *, size_t)                   \
    X(void, QueueSubmit, void *, size_t, void *const *)                                         \
    X(uint64_t, BufferMapAsync, void *, uint64_t, size_t, size_t, wgpu_callback)                \
    X(const void *, BufferGetConstMappedRange, void *, size_t, size_t)                          \
    X(void, BufferUnmap, void *)                                                                \
    X(void, InstanceRelease, void *)                                                            \
    X(void, AdapterRelease, void *)                                                             \
    X(void, DeviceRelease, void *)                                                              \
    X(void, QueueRelease, void *)                                                               \
    X(void, BufferRelease, void *)                                                              \
    X(void, ShaderModuleRelease, void *)                                                        \
    X(void, BindGroupLayoutRelease, void *)                                                     \
    X(void, PipelineLayoutRelease, void *)                                                      \
    X(void, ComputePipelineRelease, void *)                                                     \
    X(void, BindGroupRelease, void *)                                                           \
    X(void, CommandEncoderRelease, void *)                                                      \
    X(void, ComputePassEncoderRelease, void *)                                                  \
    X(void, CommandBufferRelease, void *)

typedef struct wgpu {
#define WGPU_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    WGPU_FUNCTIONS(WGPU_MEMBER)
#undef WGPU_MEMBER
} wgpu;

/* Fails with INGLE_ERROR_NOT_FOUND if the library is not installed. It is never unloaded. */
bool wgpu_load(wgpu *functions, ingle_error *error);
