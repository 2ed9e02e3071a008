#include attention

@group(0) @binding(3) var<storage, read> partials: array<f32>;
@group(0) @binding(4) var<storage, read_write> output: array<f32>;

var<workgroup> headers: array<vec2f, 32>; // [split]: its highest score, and its sum of weights

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let task = task_of(group);
    if group.z >= task.count {
        return;
    }
    if index < task.splits {
        let start = partial_start(task, index, group.z);
        headers[index] = vec2f(partials[start], partials[start + 1u]);
    }
    workgroupBarrier();
    var highest = UNSEEN;
    for (var split = 0u; split < task.splits; split++) {
        highest = max(highest, headers[split].x);
    }
    let query = query_of(task, group.z);
    for (var column = index; column < args.value_size; column += THREADS) {
        var sums = vec2f(); // of this column, and of the weights
        for (var split = 0u; split < task.splits; split++) {
            let at = partial_start(task, split, group.z) + 2u + args.value_skip + column;
            sums += vec2f(partials[at], headers[split].y) * exp(max(headers[split].x - highest, -100.0));
        }
        output[output_start(task, query) + column] = sums.x * final_factor(query.y, highest, sums.y);
    }
}
