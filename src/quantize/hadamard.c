#include "quantize/hadamard.h"

#include "base/hash.h"
#include "base/memory.h"

#include <math.h>
#include <string.h>

bool hadamard_open(hadamard *self, size_t size) {
    size_t odd = size >> __builtin_ctzll(size);
    *self = (hadamard){size, odd, mem_array(odd, sizeof *self->waves)};
    for (size_t i = 0; self->waves && i < odd; i++) {
        double angle = 2 * M_PI * (double)i / (double)odd;
        self->waves[i] = (float)((cos(angle) + sin(angle)) / sqrt((double)size));
    }
    return self->waves != NULL;
}

void hadamard_turn(const hadamard *self, float *values, size_t lanes, float *room) {
    size_t count = self->size * lanes, block = count / self->odd;
    for (size_t i = 0; i < self->size; i++) {
        float sign = hash_add(self->size, i) & 1 ? -1.0f : 1.0f;
        for (size_t at = i * lanes; at < (i + 1) * lanes; at++)
            room[at] = sign * values[at];
    }
    for (size_t apart = lanes; apart < block; apart *= 2)
        for (float *run = room; run < room + count; run += 2 * apart)
            for (size_t at = 0; at < apart; at++) {
                float first = run[at], second = run[at + apart];
                run[at] = first + second;
                run[at + apart] = first - second;
            }
    memset(values, 0, count * sizeof *values);
    for (size_t to = 0; to < self->odd; to++)
        for (size_t from = 0; from < self->odd; from++) {
            float wave = self->waves[to * from % self->odd];
            for (size_t at = 0; at < block; at++)
                values[to * block + at] += wave * room[from * block + at];
        }
}
