#include delta

@group(0) @binding(2) var<storage, read> filters: array<f32>;
@group(0) @binding(3) var<storage, read> input: array<f32>;
@group(0) @binding(4) var<storage, read_write> states: array<f32>;
@group(0) @binding(5) var<storage, read_write> mixed: array<f32>;

fn kept_at(slot: u32, tap: u32, channel: u32) -> u32 {
    return (slot + 1u) * args.slot_floats - (TAPS - tap) * args.channels + channel;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) place: vec3u) {
    let channel = place.x;
    if channel >= args.channels {
        return;
    }
    let run = sequence_at(place.y);
    var weights: array<f32, TAPS>;
    var inputs: array<f32, TAPS + 1u>; // from 1 on: those that the next token needs
#unroll tap TAPS
    weights[tap] = filters[channel * TAPS + tap];
    if tap > 0u && run.state != NOT_A_SLOT {
        inputs[tap] = states[kept_at(run.state, tap, channel)];
    }
#end
    for (var row = run.first_row; row < run.first_row + run.row_count; row++) {
        let save = token_field(row, TOKEN_SAVE);
        var sum = 0.0;
        inputs[TAPS] = input[row_start(args.input, row) + channel];
#unroll tap TAPS
        inputs[tap] = inputs[tap + 1u];
        sum += weights[tap] * inputs[tap];
        if tap > 0u && save != NOT_A_SLOT {
            states[kept_at(save, tap, channel)] = inputs[tap];
        }
#end
        mixed[row * args.mixed_stride + channel] = sum * sigmoid(sum);
    }
}
