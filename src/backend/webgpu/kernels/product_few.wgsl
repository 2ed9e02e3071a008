// Streams 16 rows of weights past a few tokens. Each run of 32 threads takes a slice of the
// columns: eight threads side by side along four rows each, so that they share their inputs.
#include product
#include reduce

const SLICES = THREADS / 32u;

var<workgroup> slices: array<vec4f, TOKENS * SLICES * 4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let work = find_work(group);
    if work.count == 0u {
        return;
    }
    let row = group.x * 16u + index / 8u % 4u * 4u;
    let rows = vec4u(first_unit(work, row), first_unit(work, row + 1u), first_unit(work, row + 2u),
                     first_unit(work, row + 3u));
    var starts: array<u32, TOKENS>;
    var sums: array<vec4f, TOKENS>;
#unroll token TOKENS
    starts[token] = input_start(work, token);
#end
    for (var at = index / 32u * 8u + index % 8u; at < row_units(); at += SLICES * 8u) {
        let a = load_unit(rows.x + at);
        let b = load_unit(rows.y + at);
        let c = load_unit(rows.z + at);
        let d = load_unit(rows.w + at);
#unroll i UNIT / 4
        let columns = transpose(mat4x4f(quad(a, i), quad(b, i), quad(c, i), quad(d, i)));
#unroll token TOKENS
        sums[token] = accumulate(sums[token], columns, input_quad(starts[token], at * QUADS + i));
#end
#end
    }
#unroll token TOKENS
    let sum = sum_lanes(sums[token], 8u);
    if index % 8u == 0u {
        slices[token * SLICES * 4u + index / 8u] = sum;
    }
#end
    workgroupBarrier();
    if index < 16u * TOKENS {
        var total = vec4f();
        for (var slice = 0u; slice < SLICES; slice++) {
            total += slices[(index / 16u * SLICES + slice) * 4u + index / 4u % 4u];
        }
        finish(work, index / 16u, group.x * 16u + index % 16u, total[index % 4u]);
    }
}
