#include step
#include reduce
#include cache

struct Arguments {
    rows: vec2u,
    key_column: u32,
    value_column: u32,
    query_heads: u32,
    cache_heads: u32,
    key_size: u32,
    value_size: u32,
    pool: u32,
    rope: u32,
    pairs: u32,
    norms_queries: u32,
    norms_keys: u32,
    key_norm_start: u32,
    query_epsilon: f32,
    key_epsilon: f32,
}

@group(0) @binding(2) var<storage, read> query_gain: array<f32>;
@group(0) @binding(3) var<storage, read> key_gain: array<f32>;
@group(0) @binding(4) var<storage, read_write> rows: array<f32>;
#if INT8
@group(0) @binding(5) var<storage, read_write> cache: array<u32>; // as two groups share the scales' unit
#else
@group(0) @binding(5) var<storage, read_write> cache: array<Stored>;
#end

var<workgroup> head: array<f32, (SIZE + 7u) / 8u * 8u>; // zeros past its end

fn normalize_head(is_query: bool) {
    let start = select(args.key_norm_start, 0u, is_query);
    var squares = 0.0;
    for (var i = start + thread; i < args.key_size; i += THREADS) {
        squares += head[i] * head[i];
    }
    let mean = sum_lanes(vec4f(squares), THREADS).x / f32(args.key_size - start);
    let factor = inverseSqrt(mean + select(args.key_epsilon, args.query_epsilon, is_query));
    for (var i = start + thread; i < args.key_size; i += THREADS) {
        if is_query {
            head[i] *= factor * query_gain[i];
        } else {
            head[i] *= factor * key_gain[i - start];
        }
    }
    workgroupBarrier();
}

fn turn_head(token: u32) {
    let turns = batch[STEP_TURNS + args.rope] + token * args.pairs * 2u;
    for (var i = thread; i < args.pairs; i += THREADS) {
        let turn = bitcast<vec2f>(vec2u(batch[turns + 2u * i], batch[turns + 2u * i + 1u]));
        let first = head[i];
        let second = head[i + args.pairs];
        head[i] = first * turn.x - second * turn.y;
        head[i + args.pairs] = second * turn.x + first * turn.y;
    }
    workgroupBarrier();
}

fn four_at(at: u32) -> vec4f {
    return vec4f(head[at], head[at + 1u], head[at + 2u], head[at + 3u]);
}

fn store_head(token: u32, cache_head: u32, is_value: bool, size: u32) {
    let key_units = (args.key_size + 7u) / 8u;
    let units = key_units + (args.value_size + 7u) / 8u;
    let slot = token_field(token, TOKEN_SLOTS + args.pool);
    let entry = (slot * args.cache_heads + cache_head) * (units + INT8);
    let first = entry + select(0u, key_units, is_value);
#if INT8
    var largest = 1e-30;
    for (var i = thread; i < size; i += THREADS) {
        largest = max(largest, abs(head[i]));
    }
    let scale = max_lanes(vec4f(largest), THREADS).x / 127.0;
    if thread == 0u {
        cache[2u * (entry + units) + u32(is_value)] = bitcast<u32>(scale);
    }
    for (var i = thread; i < (size + 7u) / 8u; i += THREADS) {
        let unit = narrow(mat2x4f(four_at(8u * i) / scale, four_at(8u * i + 4u) / scale));
        cache[2u * (first + i)] = unit.x;
        cache[2u * (first + i) + 1u] = unit.y;
    }
#else
    for (var i = thread; i < (size + 7u) / 8u; i += THREADS) {
        cache[first + i] = narrow(mat2x4f(four_at(8u * i), four_at(8u * i + 4u)));
    }
#end
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    let group = in_whole(id);
    let is_query = group.x < args.query_heads;
    let is_value = group.x >= args.query_heads + args.cache_heads;
    let number = group.x - select(args.query_heads, 0u, is_query) - select(0u, args.cache_heads, is_value);
    let size = select(args.key_size, args.value_size, is_value);
    let column = select(select(args.key_column, args.value_column, is_value), args.rows.x, is_query);
    let first = group.y * args.rows.y + column + number * size;
    for (var i = index; i < (size + 7u) / 8u * 8u; i += THREADS) {
        head[i] = select(0.0, rows[first + min(i, size - 1u)], i < size);
    }
    workgroupBarrier();
    if !is_value {
        if select(args.norms_keys, args.norms_queries, is_query) != 0u {
            normalize_head(is_query);
        }
        turn_head(group.y);
    }
    if is_query {
        for (var i = index; i < size; i += THREADS) {
            rows[first + i] = head[i];
        }
    } else {
        store_head(group.y, number, is_value, size);
    }
}
