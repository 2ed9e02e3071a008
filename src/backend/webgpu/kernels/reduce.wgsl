// Sums and maxima over runs of a group's threads. Subgroups do the first steps, where there are any.

var<private> thread: u32; // each kernel's `main` sets it
var<workgroup> exchange: array<vec4f, THREADS / SUBGROUP>;

fn join(a: vec4f, b: vec4f, highest: bool) -> vec4f {
    return select(a + b, max(a, b), highest);
}

// Each aligned run of `lanes` threads, a power of two, gets its result. All threads must call it.
fn reduce(own: vec4f, lanes: u32, highest: bool) -> vec4f {
    var value = own;
#if SUBGROUP > 1
    for (var apart = 1u; apart < min(lanes, SUBGROUP); apart *= 2u) {
        value = join(value, subgroupShuffleXor(value, apart), highest);
    }
#end
    for (var done = SUBGROUP; done < lanes; done *= 16u) {
        let count = min(lanes / done, 16u);
        workgroupBarrier();
        if thread % done == 0u {
            exchange[thread / done] = value;
        }
        workgroupBarrier();
        let first = thread / done / count * count;
        value = exchange[first];
        for (var i = 1u; i < count; i++) {
            value = join(value, exchange[first + i], highest);
        }
    }
    return value;
}

fn sum_lanes(own: vec4f, lanes: u32) -> vec4f {
    return reduce(own, lanes, false);
}

fn max_lanes(own: vec4f, lanes: u32) -> vec4f {
    return reduce(own, lanes, true);
}
