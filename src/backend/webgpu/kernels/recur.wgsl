// Eight threads hold the state of one value in their registers, and go through the tokens in turn.
#include delta
#include reduce

@group(0) @binding(2) var<storage, read> rates: array<f32>;
@group(0) @binding(3) var<storage, read> rate_biases: array<f32>;
@group(0) @binding(4) var<storage, read> input: array<f32>;
@group(0) @binding(5) var<storage, read> mixed: array<f32>;
@group(0) @binding(6) var<storage, read_write> states: array<f32>;
@group(0) @binding(7) var<storage, read_write> output: array<f32>;

const EACH = (KEY_SIZE + 7u) / 8u;

// A GPU's logarithm is too rough near 1.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.03);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let run = sequence_at(group.y);
    let head = group.z;
    let lane = index % 8u;
    let is_real = group.x * 16u + index / 8u < args.value_size;
    let value = head * args.value_size + min(group.x * 16u + index / 8u, args.value_size - 1u);
    let keys = args.key_heads * KEY_SIZE;
    let query = head / (args.value_heads / args.key_heads) * KEY_SIZE + lane;
    var state: array<f32, EACH>;
    if is_real && run.state != NOT_A_SLOT {
#unroll i KEY_SIZE / 8
        if 8u * i + lane < KEY_SIZE {
            state[i] = states[run.state * args.slot_floats + value * KEY_SIZE + 8u * i + lane];
        }
#end
    }
    for (var row = run.first_row; row < run.first_row + run.row_count; row++) {
        let first = row * args.mixed_stride;
        let gates = row_start(args.input, row) + args.channels + args.value_heads * args.value_size;
        let decay = exp(rates[head] * softplus(input[gates + args.value_heads + head] + rate_biases[head]));
        var key: array<f32, EACH>;
        var dots = vec4f(); // S k, S q, k q
#unroll i KEY_SIZE / 8
        if 8u * i + lane < KEY_SIZE {
            let asked = mixed[first + query + 8u * i];
            key[i] = mixed[first + keys + query + 8u * i];
            dots += vec4f(state[i] * key[i], state[i] * asked, key[i] * asked, 0.0);
        } else {
            key[i] = 0.0;
        }
#end
        dots = sum_lanes(dots, 8u);
        let change = (mixed[first + 2u * keys + value] - decay * dots.x) * sigmoid(input[gates + head]);
#unroll i KEY_SIZE / 8
        state[i] = state[i] * decay + key[i] * change;
#end
        if is_real && lane == 0u {
            output[row_start(args.output, row) + value] =
                (decay * dots.y + change * dots.z) * inverseSqrt(f32(KEY_SIZE));
        }
        let save = token_field(row, TOKEN_SAVE);
        if is_real && save != NOT_A_SLOT {
#unroll i KEY_SIZE / 8
            if 8u * i + lane < KEY_SIZE {
                states[save * args.slot_floats + value * KEY_SIZE + 8u * i + lane] = state[i];
            }
#end
        }
    }
}
