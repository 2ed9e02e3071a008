// Streams 16 rows of weights past a few tokens. Four neighbouring threads have four rows each and
// the same unit of columns, so that one load of the input serves them all.
#include matmul

const RUN = max(SUBGROUP, 4u); // threads whose sums are joined by shuffles
const RUNS = THREADS / RUN;

var<workgroup> runs: array<vec4f, TOKENS * RUNS * 4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let work = find_work(group);
    if work.count == 0u {
        return;
    }
    let row = group.x * 16u + index % 4u * 4u;
    let rows = vec4u(first_unit(work, row), first_unit(work, row + 1u), first_unit(work, row + 2u),
                     first_unit(work, row + 3u));
    var starts: array<u32, TOKENS>;
    var sums: array<vec4f, TOKENS>;
#unroll token TOKENS
    starts[token] = input_start(work, token);
#end
    for (var at = index / 4u; at < row_units(); at += THREADS / 4u) {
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
    var sum = sums[token];
#if SUBGROUP > 4
    for (var apart = 4u; apart < RUN; apart *= 2u) {
        sum += subgroupShuffleXor(sum, apart);
    }
#end
    if index % RUN < 4u {
        runs[(token * RUNS + index / RUN) * 4u + index % 4u] = sum;
    }
#end
    workgroupBarrier();
    if index < 16u * TOKENS {
        var total = vec4f();
        for (var run = 0u; run < RUNS; run++) {
            total += runs[(index / 16u * RUNS + run) * 4u + index / 4u % 4u];
        }
        finish(work, index / 16u, group.x * 16u + index % 16u, total[index % 4u]);
    }
}
