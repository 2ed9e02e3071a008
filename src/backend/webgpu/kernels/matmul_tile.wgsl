// Multiplies a tile of rows by a tile of tokens, 16 columns at a time, through the group's memory. A
// thread sums 8 rows by EACH tokens, while the next columns are on their way. With few tokens there
// would be few groups, so SLICES runs of threads then share out the columns of fewer rows.
#include matmul

const SPAN = THREADS / SLICES;
const ROWS = 128u / SLICES;
const ROW_LANES = ROWS / 8u;
const TOKEN_LANES = SPAN / ROW_LANES;
const EACH = TOKENS / TOKEN_LANES;
const LOADS = TOKENS * 4u / SPAN;
const HALVES = UNIT / 16u;
const VALUES = 512u;

// Weights [quad][slice][row], and from VALUES on [slice][quad][token ^ 2 * quad], which spreads the
// banks.
var<workgroup> tile: array<vec4f, 1024>;

fn four_rows(at: u32) -> mat4x4f {
    return transpose(mat4x4f(tile[at], tile[at + ROW_LANES], tile[at + 2u * ROW_LANES],
                             tile[at + 3u * ROW_LANES]));
}

// The unit that a slice takes in a round. It may be past the end of the row.
fn unit_in(slice: u32, round: u32) -> u32 {
    return round / HALVES * SLICES + slice;
}

fn fetch(start: u32, slice: u32, round: u32, at: u32) -> vec4f {
    let unit = unit_in(slice, round);
    let four = input_quad(start, min(unit, row_units() - 1u) * QUADS + round % HALVES * 4u + at);
    return select(four, vec4f(), SLICES > 1u && unit >= row_units());
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    let work = find_work(group);
    if work.count == 0u {
        return;
    }
    let slice = index / SPAN;
    let lane = index % SPAN;
    // Neighbours read the same weights, and next neighbours the same values.
    let row = lane / 2u % ROW_LANES;
    let token = lane / (2u * ROW_LANES) * 2u + lane % 2u;
    let own_row = first_unit(work, group.x * ROWS + index % ROWS);
    var unit = load_unit(own_row + min(slice, row_units() - 1u));
    var starts: array<u32, LOADS>;
    var ahead: array<vec4f, LOADS>;
#unroll i TOKENS * 4 * SLICES / THREADS
    starts[i] = input_start(work, (i * SPAN + lane) / 4u);
    ahead[i] = fetch(starts[i], slice, 0u, lane % 4u);
#end
    var sums: array<vec4f, 2u * EACH>;
    let rounds = (row_units() + SLICES - 1u) / SLICES * HALVES;
    let values = VALUES + slice * 4u * TOKENS;
    for (var next = 1u; next <= rounds; next++) {
        workgroupBarrier();
#unroll half UNIT / 16
        if index < 128u && (next - 1u) % HALVES == half {
#unroll i 4
            tile[i * 128u + index] = quad(unit, 4u * half + i);
#end
        }
#end
#unroll i TOKENS * 4 * SLICES / THREADS
        tile[values + lane % 4u * TOKENS + (((i * SPAN + lane) / 4u) ^ (lane % 4u * 2u))] = ahead[i];
#end
        workgroupBarrier();
        if next < rounds {
            if index < 128u && next % HALVES == 0u {
                unit = load_unit(own_row + min(unit_in(slice, next), row_units() - 1u));
            }
#unroll i TOKENS * 4 * SLICES / THREADS
            ahead[i] = fetch(starts[i], slice, next, lane % 4u);
#end
        }
        for (var at = 0u; at < 4u; at++) {
            let upper = four_rows(at * 128u + slice * ROWS + row);
            let lower = four_rows(at * 128u + slice * ROWS + row + ROWS / 2u);
            let first = values + at * TOKENS + (token ^ (at * 2u));
#unroll i TOKENS * 16 / THREADS
            let four = tile[first + i * TOKEN_LANES];
            sums[2u * i] = accumulate(sums[2u * i], upper, four);
            sums[2u * i + 1u] = accumulate(sums[2u * i + 1u], lower, four);
#end
        }
    }
    // A copy, as indexing the sums would take them out of registers.
    var results: array<vec4f, 2u * EACH / SLICES>;
#if SLICES > 1
    workgroupBarrier();
#unroll i TOKENS * 32 / THREADS
    tile[i * THREADS + index] = sums[i];
#end
    workgroupBarrier();
    for (var i = 0u; i < 2u * EACH; i++) {
        results[i / SLICES] += tile[(slice * 2u * EACH / SLICES + i / SLICES) * THREADS + i % SLICES * SPAN + lane];
    }
#else
    results = sums;
#end
    for (var i = 0u; i < 8u * EACH / SLICES; i++) {
        let at = slice * 8u * EACH / SLICES + i;
        finish(work, token + at / 8u * TOKEN_LANES, group.x * ROWS + row + at % 8u * ROW_LANES,
               results[i / 4u][i % 4u]);
    }
}
