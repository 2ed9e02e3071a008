#include step
#include reduce

struct Arguments {
    input: vec2u,
    output: vec2u,
    same: u32,
    has_gain: u32,
    adds: u32,
    epsilon: f32,
    scale: f32,
}

@group(0) @binding(2) var<storage, read> gain: array<f32>;
@group(0) @binding(3) var<storage, read> input: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

const EACH = (SLICE + THREADS - 1u) / THREADS;

// Every load is issued before the first is needed.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let group = in_whole(id);
    let source = row_start(args.input, group.y) + group.x * SLICE;
    let goal = row_start(args.output, group.y) + group.x * SLICE;
    var values: array<f32, EACH>;
    var gains: array<f32, EACH>;
    if args.same != 0u {
#unroll i SLICE / THREADS
        values[i] = output[source + min(i * THREADS + index, SLICE - 1u)];
#end
    } else {
#unroll i SLICE / THREADS
        values[i] = input[source + min(i * THREADS + index, SLICE - 1u)];
#end
    }
    var squares = 0.0;
#unroll i SLICE / THREADS
    gains[i] = select(1.0, gain[min(i * THREADS + index, SLICE - 1u) * args.has_gain], args.has_gain != 0u);
    squares += select(0.0, values[i] * values[i], i * THREADS + index < SLICE);
#end
    let factor = inverseSqrt(sum_lanes(vec4f(squares), THREADS).x / f32(SLICE) + args.epsilon);
#unroll i SLICE / THREADS
    values[i] *= factor * gains[i];
    if args.adds != 0u && i * THREADS + index < SLICE {
        values[i] += output[goal + i * THREADS + index];
    }
#end
#unroll i SLICE / THREADS
    if i * THREADS + index < SLICE {
        output[goal + i * THREADS + index] = values[i] * args.scale;
    }
#end
}
