// The step, as backend/gpu/kernels.h lays it out. That file also gives each kernel's contract.
// wgpu-native does not clear a group's memory, whatever WGSL promises.

@group(0) @binding(0) var<uniform> args: Arguments;
@group(0) @binding(1) var<storage, read> batch: array<u32>;

const STEP_TOKENS = 3u;
const STEP_OUTPUT_COUNT = 1u;
const STEP_OUTPUTS = 4u;
const STEP_SEQUENCES = 5u;
const STEP_DRAWS = 6u;
const STEP_TURNS = 8u;
const STEP_TASKS = 16u;
const STEP_LORAS = 48u;
const STEP_SUPPLIED = 49u;
const STEP_SKIPPED = 50u;
const STEP_REACHES = 51u;

const TOKEN_ID = 0u;
const TOKEN_SLOTS = 1u;
const TOKEN_SAVE = 3u;
const NOT_A_SLOT = 0xFFFFFFFFu;

fn token_field(row: u32, field: u32) -> u32 {
    return batch[batch[STEP_TOKENS] + 4u * row + field];
}

struct Sequence {
    first_row: u32,
    row_count: u32,
    position: u32,
    state: u32,
    pages: vec2u,
}

fn sequence_at(index: u32) -> Sequence {
    let at = batch[STEP_SEQUENCES] + 6u * index;
    return Sequence(batch[at], batch[at + 1u], batch[at + 2u], batch[at + 3u],
                    vec2u(batch[at + 4u], batch[at + 5u]));
}

// A place in the grid, of which this launch may be a piece.
fn in_whole(place: vec3u) -> vec3u {
    return vec3u(place.x, place.y + batch[STEP_SKIPPED], place.z);
}

// A view is (column, stride).
fn row_start(view: vec2u, row: u32) -> u32 {
    return view.x + row * view.y;
}

// It never overflows.
fn sigmoid(x: f32) -> f32 {
    let small = exp(-min(abs(x), 87.0));
    return select(small, 1.0, x >= 0.0) / (1.0 + small);
}

// `form` is (sharpness, cubic, limit, offset).
fn open_gate(form: vec4f, plain: u32, opening: f32, value: f32) -> f32 {
    let gate = select(opening, form.z, opening > form.z);
    let cut = select(value, sign(value) * form.z, abs(value) > form.z);
    let near = clamp(gate, -1e4, 1e4);
    let share = sigmoid(near * (form.x + form.y * near * near));
    return select(gate, 1.0, plain != 0u) * share * (cut + form.w);
}
