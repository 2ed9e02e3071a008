// What shrink and expand share. backend/gpu/forms.h lays out the factors.

struct Arguments {
    input: vec2u,
    output: vec2u,
    of_outputs: u32,
    looks_up: u32,
    pieces: u32,
    max_rank: u32,
    rank_groups: u32,
}

@group(0) @binding(2) var<storage, read> factors: array<u32>;

// A piece, and what one row's adapter does to it.
struct Term {
    input: u32,
    inputs: u32,
    output: u32,
    outputs: u32,
    rank: u32,
    down: u32,
    up: u32,
    gain: u32,
    bias: u32,
}

fn term_of(row: u32, piece: u32) -> Term {
    let adapter = batch[batch[STEP_LORAS] + args.of_outputs * batch[0] + row];
    let own = 4u * piece;
    let at = 4u * args.pieces + 5u * (adapter * args.pieces + piece);
    return Term(factors[own], factors[own + 1u], factors[own + 2u], factors[own + 3u], factors[at],
                factors[at + 1u], factors[at + 2u], factors[at + 3u], factors[at + 4u]);
}

fn factor(at: u32) -> f32 {
    return bitcast<f32>(factors[at]);
}

fn inner_start(row: u32, piece: u32) -> u32 {
    return (row * args.pieces + piece) * args.max_rank;
}
