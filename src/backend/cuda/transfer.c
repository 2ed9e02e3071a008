/* Copies pages and state slots to and from the host. Each lies in a small part for each layer, and
 * only copies to and from pinned memory can be queued without waiting for one another. */
#include "backend/cuda/device.h"

enum { FERRY_BYTES = 8 << 20 };

typedef struct ferry {
    card *card;
    bool to_device;
    uint8_t *pinned;
    uint8_t *host; /* what the start of `pinned` stands for */
    size_t bytes;  /* that are on their way */
} ferry;

static void arrive(ferry *self) {
    CARD_CALL(self->card, cuStreamSynchronize, self->card->stream);
    if (!self->to_device && self->bytes && card_ok(self->card))
        memcpy(self->host, self->pinned, self->bytes);
    self->host += self->bytes;
    self->bytes = 0;
}

static void carry(ferry *self, void *items, size_t number, size_t item_bytes) {
    card *gpu = self->card;
    for (size_t done = 0, bytes = 0; done < item_bytes && card_ok(gpu); done += bytes) {
        uint8_t *part = (uint8_t *)items + number * item_bytes + done;
        uint8_t *pinned = self->pinned + self->bytes;
        bytes = MIN(item_bytes - done, FERRY_BYTES - self->bytes);
        if (self->to_device) {
            memcpy(pinned, self->host + self->bytes, bytes);
            CARD_CALL(gpu, cuMemcpyHtoDAsync, part, pinned, bytes, gpu->stream);
        } else {
            CARD_CALL(gpu, cuMemcpyDtoHAsync, pinned, part, bytes, gpu->stream);
        }
        if ((self->bytes += bytes) == FERRY_BYTES)
            arrive(self);
    }
}

bool cuda_transfer(void *base, const step_transfer *copy, ingle_error *error) {
    cuda *device = base;
    const program *code = device->code;
    size_t blocks = (size_t)(device->limits.page_size / CHUNK_KEYS);
    card_enter(&device->card);
    if (!device->pinned_pages)
        device->pinned_pages = card_pinned(&device->card, FERRY_BYTES);
    ferry self = {&device->card, copy->to_device, device->pinned_pages, copy->bytes};
    for (int32_t at = 0; at < copy->count; at++) {
        size_t number = (size_t)copy->numbers[at];
        for (size_t i = 0; copy->pool == POOL_STATES && i < code->state_count; i++)
            carry(&self, device->states[i], number,
                  cuda_state_floats(&code->states[i]) * sizeof(float));
        for (size_t i = 0; i < code->cache_count; i++)
            if (step_pool_of(&device->limits, &code->caches[i]) == copy->pool)
                carry(&self, device->caches[i], number,
                      blocks * cuda_block_bytes(device, &code->caches[i]));
    }
    arrive(&self);
    return card_leave(&device->card, error);
}
