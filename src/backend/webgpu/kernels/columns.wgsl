// What permute and add share.

struct Arguments {
    input: vec2u,
    output: vec2u,
    scores: vec2u,
    width: u32,
    has_scores: u32,
}

@group(0) @binding(3) var<storage, read> input: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;
