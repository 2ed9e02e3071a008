// A group takes a row of logits. Filters become thresholds, found on a shortlist of the highest
// logits whenever that is long enough.
#include step
#include reduce
#include noise

struct Arguments {
    logits: vec2u,
    count: u32,
    soft_cap: f32,
}

@group(0) @binding(2) var<storage, read_write> logits: array<f32>;
@group(0) @binding(3) var<storage, read_write> adjusted: array<f32>;
@group(0) @binding(4) var<storage, read_write> results: array<u32>;

const BANNED = -3e38;
const NO_TOKEN = 0x1p24f; // tokens are reduced as floats
const CAPACITY = 1280u;
const DRAW_WORDS = 12u;
const RESULT_WORDS = 42u;

var<workgroup> listed_values: array<f32, CAPACITY>;
var<workgroup> listed_tokens: array<u32, CAPACITY>;
var<workgroup> listed_counts: array<u32, THREADS>;
var<workgroup> agreed: vec4f;
var<private> row: u32;

// A result that the compiler knows to be the same in every thread.
fn agree(value: vec4f) -> vec4f {
    workgroupBarrier();
    if thread == 0u {
        agreed = value;
    }
    return workgroupUniformLoad(&agreed);
}

// ---- Sets of tokens ----------------------------------------------------------------------------

const MODEL = 0u;
const ADJUSTED = 1u;
const SHORTLIST = 2u;

// It holds every token whose logit is at least `floor`.
struct Candidates {
    source: u32,
    count: u32,
    floor: f32,
}

struct Four {
    values: vec4f, // BANNED past the end
    tokens: vec4u,
}

fn fetch(among: Candidates, first: u32) -> Four {
    let wanted = first + THREADS * vec4u(0u, 1u, 2u, 3u);
    let at = min(wanted, vec4u(among.count - 1u));
    var four = Four(vec4f(), at);
    if among.source == MODEL {
        let place = row_start(args.logits, row) + at;
        four.values = vec4f(logits[place.x], logits[place.y], logits[place.z], logits[place.w]);
    } else if among.source == ADJUSTED {
        let place = row * args.logits.y + at;
        four.values = vec4f(adjusted[place.x], adjusted[place.y], adjusted[place.z], adjusted[place.w]);
    } else {
        four = Four(vec4f(listed_values[at.x], listed_values[at.y], listed_values[at.z], listed_values[at.w]),
                    vec4u(listed_tokens[at.x], listed_tokens[at.y], listed_tokens[at.z], listed_tokens[at.w]));
    }
    four.values = select(vec4f(BANNED), four.values, wanted < vec4u(among.count));
    return four;
}

// (value, token): the higher value, and of equals the lower token.
fn better(best: vec2f, values: vec4f, tokens: vec4u) -> vec2f {
    var found = best;
#unroll i 4
    if values[i] > found.x || (values[i] == found.x && f32(tokens[i]) < found.y) {
        found = vec2f(values[i], f32(tokens[i]));
    }
#end
    return found;
}

fn best_of_all(own: vec2f) -> vec2f {
    let value = max_lanes(vec4f(own.x), THREADS).x;
    let token = -max_lanes(vec4f(-select(NO_TOKEN, own.y, own.x == value)), THREADS).x;
    return agree(vec4f(value, min(token, f32(args.count - 1u)), 0.0, 0.0)).xy;
}

var<private> own_top: f32; // of this thread's share, in the last survey
var<private> own_faults: vec4u;

fn survey(among: Candidates) -> vec2f {
    var best = vec2f(BANNED, NO_TOKEN);
    for (var first = thread; first < among.count; first += 4u * THREADS) {
        let four = fetch(among, first);
        own_faults |= vec4u((bitcast<vec4u>(four.values) & vec4u(0x7F800000u)) == vec4u(0x7F800000u));
        best = better(best, four.values, four.tokens);
    }
    own_top = best.x;
    return best_of_all(best);
}

// The logarithm of how likely tokens are, beside the likeliest.
fn log_ratios(values: vec4f, top: f32, sharpness: f32) -> vec4f {
    return max(0.5 * values - 0.5 * top, vec4f(-1e8)) * (2.0 * sharpness);
}

// Of the tokens from `least` up: their mass, or with a sharpness of 0 their number.
fn total(among: Candidates, least: f32, top: f32, sharpness: f32) -> f32 {
    var sums = vec4f();
    for (var first = thread; first < among.count; first += 4u * THREADS) {
        let values = fetch(among, first).values;
        let counted = (values >= vec4f(least)) & (values > vec4f(BANNED));
        sums += select(vec4f(), exp(log_ratios(values, top, sharpness)), counted);
    }
    return agree(sum_lanes(vec4f(dot(sums, vec4f(1.0))), THREADS)).x;
}

// The lowest of the tops of every four threads has at least 64 logits at or above it, and
// seldom a thousand. If it has, the shortlist is the whole set.
fn shortlist(whole: Candidates) -> Candidates {
    let floor = agree(-max_lanes(-max_lanes(vec4f(own_top), 4u), THREADS)).x;
    var place = 0u;
    for (var fills = 0u; fills < 2u; fills++) { // it counts first, so that the order is fixed
        for (var first = thread; first < whole.count; first += 4u * THREADS) {
            let four = fetch(whole, first);
            for (var i = 0u; i < 4u && any(four.values >= vec4f(floor)); i++) {
                if four.values[i] >= floor && four.values[i] > BANNED {
                    if fills != 0u && place < CAPACITY {
                        listed_values[place] = four.values[i];
                        listed_tokens[place] = four.tokens[i];
                    }
                    place++;
                }
            }
        }
        if fills == 0u {
            listed_counts[thread] = place;
            workgroupBarrier();
            place = 0u;
            for (var earlier = 0u; earlier < thread; earlier++) {
                place += listed_counts[earlier];
            }
        }
    }
    let count = u32(agree(max_lanes(vec4f(f32(place)), THREADS)).x);
    if count > CAPACITY {
        return whole;
    }
    return Candidates(SHORTLIST, count, floor);
}

// ---- Filters -----------------------------------------------------------------------------------

fn rank_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

fn value_of(rank: u32) -> f32 {
    return bitcast<f32>(select(~rank, rank & 0x7FFFFFFFu, rank >= 0x80000000u));
}

// The highest value from which up the total comes to `goal`.
fn threshold(among: Candidates, goal: f32, top: f32, sharpness: f32) -> f32 {
    var low = rank_of(among.floor);
    var high = rank_of(top);
    while low < high {
        let middle = high - (high - low) / 2u;
        if total(among, value_of(middle), top, sharpness) >= goal {
            low = middle;
        } else {
            high = middle - 1u;
        }
    }
    return value_of(low);
}

fn float_at(at: u32) -> f32 {
    return bitcast<f32>(batch[at]);
}

fn holding(least: f32, few: Candidates, whole: Candidates) -> Candidates {
    if least >= few.floor {
        return few;
    }
    return whole;
}

// The tokens that the filters keep are those of the result that are at least its floor.
fn apply_filters(draw: u32, whole: Candidates, top: f32) -> Candidates {
    let top_k = batch[draw + 9u];
    let top_p = float_at(draw + 10u);
    let reach = float_at(draw + 11u);
    if top_k == 0u && top_p >= 1.0 && reach <= BANNED / 2.0 {
        return whole;
    }
    let few = shortlist(whole);
    var floor = BANNED;
    for (var by_mass = u32(top_k == 0u); by_mass <= u32(top_p < 1.0); by_mass++) {
        let sharpness = f32(by_mass) * float_at(draw + 8u);
        var goal = f32(top_k);
        if by_mass != 0u {
            goal = top_p * total(holding(floor, few, whole), floor, top, sharpness);
        }
        let enough = total(few, floor, top, sharpness) >= goal;
        let among = holding(select(BANNED, few.floor, enough), few, whole);
        floor = max(floor, threshold(among, goal, top, sharpness));
    }
    floor = max(floor, max(top, BANNED / 2.0) + reach);
    var kept = holding(floor, few, whole);
    kept.floor = floor;
    return kept;
}

// ---- A row -------------------------------------------------------------------------------------

fn cap_logits() {
    let first = row_start(args.logits, row);
    for (var at = first + thread; at < first + args.count; at += THREADS) {
        let x = logits[at] / args.soft_cap;
        let square = x * x;
        let series = x * (1.0 - square * (1.0 / 3.0 - square * (2.0 / 15.0 - square * 17.0 / 315.0)));
        let capped = args.soft_cap * select(2.0 * sigmoid(2.0 * x) - 1.0, series, square < 0.04);
        let is_nan = (bitcast<u32>(x) & 0x7FFFFFFFu) > 0x7F800000u;
        logits[at] = select(capped, x, is_nan);
    }
    storageBarrier();
}

fn list_top(few: Candidates, count: u32, top: f32, log_total: f32) {
    var last = vec2f(top, -1.0);
    for (var place = 0u; place < count; place++) {
        var best = vec2f(BANNED, NO_TOKEN);
        for (var first = thread; first < few.count; first += 4u * THREADS) {
            let four = fetch(few, first);
            let later = (four.values < last.xxxx) | ((four.values == last.xxxx) & (vec4f(four.tokens) > last.yyyy));
            best = better(best, select(vec4f(BANNED), four.values, later), four.tokens);
        }
        last = best_of_all(best);
        if thread == 0u {
            results[row * RESULT_WORDS + 2u + 2u * place] = u32(last.y);
            results[row * RESULT_WORDS + 3u + 2u * place] = bitcast<u32>(last.x - top - log_total);
        }
    }
}

fn adjust(draw: u32) {
    let mask = batch[draw + 3u];
    let first = row * args.logits.y;
    for (var token = thread; token < args.count; token += THREADS) {
        let allowed = mask == 0u || ((batch[mask + token / 32u] >> (token % 32u)) & 1u) != 0u;
        adjusted[first + token] = select(BANNED, logits[row_start(args.logits, row) + token], allowed);
    }
    storageBarrier();
    for (var i = thread; i < batch[draw + 5u]; i += THREADS) {
        let change = batch[draw + 4u] + 4u * i;
        let at = first + batch[change];
        let bias = float_at(change + 1u);
        let penalty = float_at(change + 2u);
        var value = adjusted[at] + bias;
        value = select(value / penalty, value * penalty, value < 0.0) - float_at(change + 3u);
        adjusted[at] = select(BANNED, clamp(value, BANNED, -BANNED), min(adjusted[at], bias) > BANNED);
    }
    storageBarrier();
}

fn draw_token(draw: u32, whole: Candidates, top: vec2f) -> u32 {
    let sharpness = float_at(draw + 8u);
    if sharpness == 0.0 || top.x <= BANNED {
        return u32(top.y);
    }
    let kept = apply_filters(draw, whole, top.x);
    let key = vec2u(batch[draw + 6u], batch[draw + 7u]);
    var best = vec2f(noise(key, u32(top.y)), top.y);
    for (var first = thread; first < kept.count; first += 4u * THREADS) {
        let four = fetch(kept, first);
        let ratios = log_ratios(four.values, top.x, sharpness);
        for (var i = 0u; i < 4u; i++) {
            // No noise is above 37.
            if four.values[i] >= kept.floor && four.values[i] > BANNED && ratios[i] + 37.0 > best.x {
                let score = ratios[i] + noise(key, four.tokens[i]);
                best = select(best, vec2f(score, f32(four.tokens[i])), score > best.x);
            }
        }
    }
    return u32(best_of_all(best).y);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) index: u32) {
    thread = index;
    row = group.y;
    let draw = batch[STEP_DRAWS] + group.y * DRAW_WORDS;
    if args.soft_cap != 0.0 {
        cap_logits();
    }
    var whole = Candidates(MODEL, args.count, BANNED);
    let top = survey(whole);
    if agree(max_lanes(vec4f(f32(any(own_faults != vec4u()))), THREADS)).x != 0.0 {
        if index == 0u {
            results[row * RESULT_WORDS] = 0xFFFFFFFFu;
        }
        return;
    }
    var log_total = 0.0;
    if batch[draw + 1u] != 0u || batch[draw + 2u] != 0u {
        log_total = log(total(whole, BANNED, top.x, 1.0));
    }
    if batch[draw + 1u] != 0u {
        list_top(shortlist(whole), batch[draw + 1u], top.x, log_total);
    }
    var token = batch[draw];
    if token == 0xFFFFFFFFu {
        var best = top;
        if batch[draw + 3u] != 0u || batch[draw + 5u] != 0u {
            adjust(draw);
            whole.source = ADJUSTED;
            best = survey(whole);
        }
        token = draw_token(draw, whole, best);
    }
    if index == 0u {
        results[row * RESULT_WORDS] = token;
        let logit = logits[row_start(args.logits, row) + token];
        results[row * RESULT_WORDS + 1u] = bitcast<u32>(logit - top.x - log_total);
    }
}
