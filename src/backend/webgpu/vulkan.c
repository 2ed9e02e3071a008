/* Asks Vulkan what wgpu-native does not tell of a card. */
#include "backend/webgpu/native.h"

#include "base/library.h"
#include "base/memory.h"

enum { MAX_CARDS = 64, MAX_HEAPS = 16, DEVICE_LOCAL = 1 };

/* The types of the structs below. */
enum {
    INSTANCE_REQUEST = 1,
    CARD_PROPERTIES = 1000059001,
    HEAP_LIST = 1000059006,
    SUBGROUPS = 1000094000,
    VARYING_SUBGROUPS = 1000225000,
    HEAP_BUDGETS = 1000237000,
};

typedef struct chained {
    uint32_t type;
    void *next;
} chained;

typedef struct application {
    chained head;
    uint64_t names[3];
    uint32_t engine_version, api_version;
} application;

typedef struct instance_request {
    chained head;
    uint32_t flags;
    const application *about;
    uint64_t layers_and_extensions[4];
} instance_request;

typedef struct card_properties {
    chained head;
    uint32_t versions[2], vendor_id, device_id;
    uint64_t rest[128];
} card_properties;

/* Of the usual subgroups, or of the least where the size can vary. */
typedef struct subgroup_properties {
    chained head;
    uint32_t size, rest[3];
} subgroup_properties;

typedef struct heap_list {
    chained head;
    uint32_t types[1 + 2 * 32];
    uint32_t count;
    struct {
        uint64_t bytes;
        uint32_t flags;
    } heaps[MAX_HEAPS];
} heap_list;

/* A driver without VK_EXT_memory_budget leaves it zero. */
typedef struct heap_budgets {
    chained head;
    uint64_t allowed[MAX_HEAPS], used[MAX_HEAPS];
} heap_budgets;

typedef struct vulkan {
    int32_t (*open)(const instance_request *, const void *, void **);
    void (*close)(void *, const void *);
    int32_t (*list)(void *, uint32_t *, void **);
    void (*describe)(void *, card_properties *);
    void (*list_heaps)(void *, heap_list *);
} vulkan;

static const library_entry entries[] = {
    {"vkCreateInstance", offsetof(vulkan, open)},
    {"vkDestroyInstance", offsetof(vulkan, close)},
    {"vkEnumeratePhysicalDevices", offsetof(vulkan, list)},
    {"vkGetPhysicalDeviceProperties2", offsetof(vulkan, describe)},
    {"vkGetPhysicalDeviceMemoryProperties2", offsetof(vulkan, list_heaps)},
};

static uint64_t largest_heap(const vulkan *api, void *card) {
    heap_budgets budgets = {{HEAP_BUDGETS}};
    heap_list found = {{HEAP_LIST, &budgets}};
    api->list_heaps(card, &found);
    uint64_t most = 0;
    for (uint32_t i = 0; i < MIN(found.count, MAX_HEAPS); i++) {
        uint64_t allowed = budgets.allowed[i] ? budgets.allowed[i] : found.heaps[i].bytes;
        if (found.heaps[i].flags & DEVICE_LOCAL)
            most = MAX(most, allowed - MIN(allowed, budgets.used[i]));
    }
    return most;
}

/* Cards of one model cannot be told apart, so the fullest of them answers. */
vulkan_facts vulkan_ask(uint32_t vendor_id, uint32_t device_id) {
    void *library = dlopen("libvulkan.so.1", RTLD_NOW | RTLD_LOCAL), *instance, *cards[MAX_CARDS];
    application about = {.api_version = 1 << 22 | 1 << 12};
    vulkan_facts facts = {0};
    vulkan api;
    if (!library || library_bind(library, entries, COUNT_OF(entries), &api) ||
        api.open(&(instance_request){{INSTANCE_REQUEST}, 0, &about}, NULL, &instance) != 0)
        return facts;
    uint32_t count = MAX_CARDS;
    if (api.list(instance, &count, cards) < 0)
        count = 0;
    for (uint32_t i = 0; i < count; i++) {
        subgroup_properties least = {{VARYING_SUBGROUPS}}, usual = {{SUBGROUPS, &least}};
        card_properties card = {{CARD_PROPERTIES, &usual}};
        api.describe(cards[i], &card);
        if (card.vendor_id != vendor_id || card.device_id != device_id)
            continue;
        uint64_t bytes = MAX(largest_heap(&api, cards[i]), 1);
        facts.free_bytes = facts.free_bytes ? MIN(facts.free_bytes, bytes) : bytes;
        facts.least_subgroup = least.size ? least.size : usual.size;
    }
    api.close(instance, NULL);
    return facts;
}
