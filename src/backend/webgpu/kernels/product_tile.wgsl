// Multiplies 128 rows of weights by a tile of tokens, 16 columns at a time, through the group's
// memory. A thread sums 8 rows by EACH tokens, while the next columns are on their way.
#include product

const LANES = THREADS / 16u; // along the tokens
const EACH = TOKENS / LANES;
const LOADS = TOKENS * 4u / THREADS;

var<workgroup> weights: array<vec4f, 4u * 128u>; // [quad][row]
var<workgroup> values: array<vec4f, 4u * TOKENS>; // [quad][token ^ 2 * quad], to spread the banks

fn four_rows(at: u32) -> mat4x4f {
    return transpose(mat4x4f(weights[at], weights[at + 16u], weights[at + 32u], weights[at + 48u]));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let work = find_work(group);
    if work.count == 0u {
        return;
    }
    // Neighbours read the same weights, and next neighbours the same values.
    let row = index / 2u % 16u;
    let token = index / 32u * 2u + index % 2u;
    let own_row = first_unit(work, group.x * 128u + index % 128u);
    var unit = load_unit(own_row);
    var starts: array<u32, LOADS>;
    var ahead: array<vec4f, LOADS>;
#unroll i TOKENS * 4 / THREADS
    starts[i] = input_start(work, (i * THREADS + index) / 4u);
    ahead[i] = input_quad(starts[i], index % 4u);
#end
    var sums: array<vec4f, 2u * EACH>;
    let rounds = row_units() * (UNIT / 16u);
    for (var next = 1u; next <= rounds; next++) {
        workgroupBarrier();
#unroll half UNIT / 16
        if index < 128u && (next - 1u) % (UNIT / 16u) == half {
#unroll i 4
            weights[i * 128u + index] = quad(unit, 4u * half + i);
#end
        }
#end
#unroll i TOKENS * 4 / THREADS
        values[index % 4u * TOKENS + (((i * THREADS + index) / 4u) ^ (index % 4u * 2u))] = ahead[i];
#end
        workgroupBarrier();
        if next < rounds {
            if index < 128u && next % (UNIT / 16u) == 0u {
                unit = load_unit(own_row + next / (UNIT / 16u));
            }
#unroll i TOKENS * 4 / THREADS
            ahead[i] = input_quad(starts[i], next * 4u + index % 4u);
#end
        }
        for (var at = 0u; at < 4u; at++) {
            let upper = four_rows(at * 128u + row);
            let lower = four_rows(at * 128u + row + 64u);
            let first = at * TOKENS + (token ^ (at * 2u));
#unroll i TOKENS * 16 / THREADS
            let four = values[first + i * LANES];
            sums[2u * i] = accumulate(sums[2u * i], upper, four);
            sums[2u * i + 1u] = accumulate(sums[2u * i + 1u], lower, four);
#end
        }
    }
    var results: array<f32, 8u * EACH>; // a copy, as indexing the sums would take them out of registers
#unroll i TOKENS * 128 / THREADS
    results[i] = sums[i / 4u][i % 4u];
#end
    for (var i = 0u; i < 8u * EACH; i++) {
        finish(work, token + i / 8u * LANES, group.x * 128u + row + i % 8u * 16u, results[i]);
    }
}
