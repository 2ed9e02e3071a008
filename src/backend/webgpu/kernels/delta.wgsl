// What DeltaNet's two kernels share.
#include step

struct Arguments {
    input: vec2u,
    output: vec2u,
    mixed_stride: u32,
    slot_floats: u32,
    channels: u32,
    key_heads: u32,
    value_heads: u32,
    key_size: u32,
    value_size: u32,
}
