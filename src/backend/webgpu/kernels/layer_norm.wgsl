#include step
#include reduce
#include mapping

// The mean is taken off before squaring, as it may be far larger than the deviation.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let row = in_whole(group).y;
    var sum = 0.0;
    for (var i = index; i < args.width; i += THREADS) {
        sum += value_at(row, i);
    }
    let mean = sum_lanes(vec4f(sum), THREADS).x / f32(args.width);
    var squares = 0.0;
    for (var i = index; i < args.width; i += THREADS) {
        let apart = value_at(row, i) - mean;
        squares += apart * apart;
    }
    let factor = inverseSqrt(sum_lanes(vec4f(squares), THREADS).x / f32(args.width) + args.epsilon);
    for (var i = index; i < args.width; i += THREADS) {
        output[row_start(args.output, row) + i] = (value_at(row, i) - mean) * factor * gain[i] + bias[i];
    }
}
