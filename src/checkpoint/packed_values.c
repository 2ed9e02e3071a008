#include "checkpoint/packed_values.h"

#include "base/memory.h"
#include "checkpoint/quantizer.h"

#define DAMAGED "so the checkpoint is damaged; download or quantize it again"

enum { PIECE_WORDS = 512 };

/* Whether some item has (or, if `differs`, lacks) the value in the bits of the mask. */
static bool has_item(const tensor *found, size_t item_bytes, uint32_t mask, uint32_t value,
                     bool differs) {
    uint64_t ones = UINT64_MAX / (UINT64_MAX >> (64 - 8 * item_bytes));
    uint64_t tops = ones << (8 * item_bytes - 1), hits = 0, words[PIECE_WORDS];
    uint64_t filler = differs ? value * ones : ~(value * ones);
    for (uint64_t at = 0; !hits && at < found->bytes; at += sizeof words) {
        size_t size = (size_t)MIN(found->bytes - at, sizeof words);
        words[(size - 1) / sizeof *words] = filler;
        memmove(words, ranges_read(found->data, at, size, words), size);
        for (size_t i = 0; i < DIV_UP(size, sizeof *words); i++) {
            uint64_t changes = (words[i] ^ value * ones) & mask * ones;
            hits |= differs ? changes : (changes - ones) & ~changes & tops;
        }
    }
    ranges_forget(found->data, 0, found->bytes);
    return hits;
}

bool packed_is_filled_with(const tensor *found, uint8_t byte) {
    return !has_item(found, 1, 0xFF, byte, true);
}

bool packed_check_scales(checkpoint *source, const tensor *scales, packed_traits traits,
                         bool are_divisors) {
    static const uint32_t exponents[] = {
        [FLOAT_F32] = 0x7F800000, [FLOAT_F16] = 0x7C00, [FLOAT_BF16] = 0x7F80};
    size_t bytes = traits.scales == SCALES_FLOAT ? float_bytes(traits.type) : 1;
    uint32_t mask = traits.scales == SCALES_FLOAT  ? exponents[traits.type]
                    : traits.scales == SCALES_E8M0 ? 0xFF
                                                   : 0x7F;
    if (source->only_sizes)
        return true;
    if (has_item(scales, bytes, mask, mask, false))
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "tensor %s holds a scale that is NaN or infinite, " DAMAGED, scales->name);
    if (are_divisors && has_item(scales, bytes, mask, 0, false))
        fault_set(&source->fault, INGLE_ERROR_FORMAT, "tensor %s holds a divisor of 0, " DAMAGED,
                  scales->name);
    return checkpoint_ok(source);
}

void packed_check_shape(checkpoint *source, const tensor *shape, int32_t rows, int32_t columns) {
    int64_t wide[] = {rows, columns}, room[2];
    int32_t narrow[] = {rows, columns};
    const void *wanted = shape->bytes == sizeof wide     ? (const void *)wide
                         : shape->bytes == sizeof narrow ? (const void *)narrow
                                                         : NULL;
    size_t size = (size_t)shape->bytes;
    if (source->only_sizes)
        return;
    if (!wanted || memcmp(ranges_read(shape->data, 0, size, room), wanted, size) != 0)
        fault_set(&source->fault, INGLE_ERROR_FORMAT,
                  "tensor %s does not hold [%d, %d], as config.json implies; use the config.json "
                  "that came with these weights",
                  shape->name, rows, columns);
    ranges_forget(shape->data, 0, size);
}

/* ---- The order of columns -------------------------------------------------------------------- */

/* Older versions of compressed-tensors say so with -1 throughout. */
static bool is_in_order(const int32_t *groups, int32_t columns, int32_t group) {
    for (int32_t first = 0, number = 0; first < columns; first += group, number++)
        for (int32_t i = first; i < MIN(columns, first + group); i++)
            if (groups[i] != (groups[0] == -1 ? -1 : number))
                return false;
    return true;
}

/* `filled` is zeroed, and has room for each group. */
static void sort_columns(checkpoint *source, const char *name, const int32_t *groups,
                         int32_t columns, int32_t group, int32_t *filled, int32_t *order) {
    int32_t count = DIV_UP(columns, group);
    for (int32_t i = 0; checkpoint_ok(source) && i < columns; i++) {
        int32_t number = groups[i];
        if (number < 0 || number >= count)
            fault_set(&source->fault, INGLE_ERROR_FORMAT,
                      "tensor %s puts column %d in group %d, but there are %d groups, " DAMAGED,
                      name, i, number, count);
        else if (filled[number] == MIN(group, columns - number * group))
            fault_set(&source->fault, INGLE_ERROR_FORMAT,
                      "tensor %s puts more than %d columns in group %d, " DAMAGED, name,
                      filled[number], number);
        else
            order[number * group + filled[number]++] = i;
    }
}

/* Matrices that read one input have one order, and are bound one after the other. */
static const int32_t *keep_order(checkpoint *source, const int32_t *order, int32_t columns) {
    quantizer *maker = source->quantizer;
    size_t bytes = (size_t)columns * sizeof *order;
    if (maker->order_columns == columns && memcmp(maker->order, order, bytes) == 0)
        return maker->order;
    int32_t *kept = checkpoint_allocate(source, bytes, 1);
    if (kept) {
        maker->order = memcpy(kept, order, bytes);
        maker->order_columns = columns;
    }
    return kept;
}

const int32_t *packed_read_order(checkpoint *source, const tensor *groups, int32_t columns,
                                 int32_t group) {
    size_t count = (size_t)columns, bytes = count * sizeof(int32_t);
    int32_t *numbers = mem_array(3, bytes);
    const int32_t *order = NULL;
    if (!numbers)
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    for (uint64_t at = 0; numbers && checkpoint_ok(source) && at < groups->bytes; at += bytes) {
        memmove(numbers, ranges_read(groups->data, at, bytes, numbers), bytes);
        if (is_in_order(numbers, columns, group))
            continue;
        if (groups->rank > 1)
            fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                      "tensor %s reorders the columns of a stack, which is not supported; use a "
                      "checkpoint with a module for each expert",
                      groups->name);
        sort_columns(source, groups->name, numbers, columns, group, numbers + count,
                     numbers + 2 * count);
        order = keep_order(source, numbers + 2 * count, columns);
    }
    ranges_forget(groups->data, 0, groups->bytes);
    free(numbers);
    return order;
}
