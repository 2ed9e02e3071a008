"""include/ingle.h for ctypes, which lets go of the GIL for every call."""

import ctypes
import os
import sys
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_size_t,
    c_uint,
    c_uint64,
    c_void_p,
)
from pathlib import Path
from typing import Any

FOLDER = Path(os.environ.get("INGLE_LIBRARY_FOLDER") or Path(__file__).parent / "_native")
PROGRAM = FOLDER / "ingle"
LIBRARY = FOLDER / ("libingle.dylib" if sys.platform == "darwin" else "libingle.so")

DEFAULT_MODEL = "mlx-community/Qwen3-1.7B-4bit"
MAX_IMAGE_BYTES = 64_000_000
MAX_CLIP_BYTES = 256_000_000
ADD_SPECIAL, PLAIN_TEXT, SKIP_SPECIAL = 1, 2, 4
(PROMPT_TOKEN, TOKEN, TEXT, REASONING, WINDOW_FULL, FINISH, CALL, CALL_ARGUMENTS, CALL_END) = range(
    9
)

STRUCTS: dict[str, Any] = {}


def struct(name: str, /, **fields: Any) -> Any:
    """The C struct ingle_NAME."""
    STRUCTS[name] = type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})
    return STRUCTS[name]


def each(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


Progress = CFUNCTYPE(c_bool, c_void_p, c_char_p, c_uint64, c_uint64)
Notice = CFUNCTYPE(None, c_void_p, c_char_p)
Fault = struct("error", status=c_int, message=c_char * 1024, field=c_char_p)
TokenValue = struct("token_value", token=c_int32, value=c_float)
Lora = struct("lora", name=c_char_p, path=c_char_p)
ModelOptions = struct(
    "model_options",
    device=c_char_p,
    **each(c_int32, "threads quantize_bits max_model_len"),
    **each(c_char_p, "tokenizer chat_template"),
    text_only=c_bool,
    **each(c_int32, "max_num_seqs max_num_batched_tokens page_size"),
    kv_cache_bytes=c_uint64,
    memory_utilization=c_double,
    progress=Progress,
    **each(c_void_p, "on_step user"),
    kv_cache_dtype=c_char_p,
    **each(c_bool, "profile no_speculation"),
    **each(c_char_p, "draft_model tool_parser reasoning_parser"),
    small_cache=c_bool,
    layers=c_int32,
    quantize=c_char_p,
    quantize_rules=POINTER(c_char_p),
    quantize_rule_count=c_size_t,
    on_notice=Notice,
    memory_budget_bytes=c_uint64,
    loras=POINTER(Lora),
    lora_count=c_size_t,
    disk_cache=c_char_p,
    disk_cache_bytes=c_uint64,
    gpu_memory_bytes=c_uint64,
    forces_acceptance=c_bool,
    forced_acceptance=c_double,
    routing=c_char_p,
)
ModelInfo = struct(
    "model_info",
    family=c_char * 32,
    **each(c_char * 64, "format device"),
    **each(c_int32, "layers hidden_size heads kv_heads head_size vocab_size"),
    **each(c_int32, "trained_context context"),
    **each(c_uint64, "parameters weight_bytes scratch_bytes cache_bytes_per_token"),
    **each(c_uint64, "cache_bytes memory_bytes"),
    **each(c_bool, "has_chat_template can_think"),
    device_note=c_char * 512,
    has_sampling_settings=c_bool,
    **each(c_char * 16, "tool_parser reasoning_parser"),
    window_bytes_per_token=c_uint64,
    window_tokens=c_int32,
    **each(c_uint64, "state_bytes mapped_expert_bytes"),
    quantize_note=c_char * 256,
    sequences=c_int32,
    is_embedder=c_bool,
    total_bytes=c_uint64,
    **each(c_bool, "memory_is_free memory_is_limited"),
    folder=c_char_p,
    loras=POINTER(Lora),
    lora_count=c_size_t,
    lora_bytes=c_uint64,
    sees_images=c_bool,
    vision_bytes=c_uint64,
    placement=c_char * 512,
    is_split=c_bool,
    **each(c_uint64, "host_bytes expert_cache_bytes"),
    memory_is_capped=c_bool,
    embedding_size=c_int32,
    drafter=c_char * 16,
    drafter_note=c_char * 256,
    purpose=c_int,
    hears_audio=c_bool,
)
Image = struct("image", data=c_char_p, size=c_size_t, width=c_int32, height=c_int32)
Audio = struct("audio", data=c_char_p, size=c_size_t, sample_rate=c_int32, path=c_char_p)
Conversation = struct(
    "conversation",
    messages=c_void_p,
    message_count=c_size_t,
    **each(c_char_p, "messages_json tools_json variables_json"),
    thinking=c_int,
    **each(c_bool, "no_generation_prompt continue_final_message"),
    reasoning_effort=c_char_p,
    images=POINTER(Image),
    image_count=c_size_t,
    cache_scope=c_uint64,
    audio=POINTER(Audio),
    audio_count=c_size_t,
)
Prompt = struct(
    "prompt",
    tokens=POINTER(c_int32),
    count=c_size_t,
    text=c_void_p,
    text_size=c_size_t,
    **each(c_bool, "is_chat in_reasoning continues"),
    tools_json=c_char_p,
    stable_count=c_size_t,
    images=c_void_p,
    second_text=c_size_t,
)
Sampling = struct(
    "sampling",
    temperature=c_float,
    top_k=c_int32,
    **each(c_float, "top_p min_p repetition_penalty presence_penalty frequency_penalty"),
    has_seed=c_bool,
    seed=c_uint64,
    logit_bias=POINTER(TokenValue),
    logit_bias_count=c_size_t,
)
RequestOptions = struct(
    "request_options",
    sampling=Sampling,
    max_tokens=c_int32,
    stop=POINTER(c_char_p),
    stop_count=c_size_t,
    **each(c_bool, "ignore_eos logprobs"),
    top_logprobs=c_int32,
    **each(c_bool, "prompt_logprobs embed pause_when_full"),
    cache_scope=c_uint64,
    **each(c_void_p, "notify user"),
    **each(c_int32, "max_calls thinking_budget"),
    json_schema=c_char_p,
    must_call=c_bool,
    **each(c_char_p, "called_tool regex"),
    grammar=c_void_p,
    min_tokens=c_int32,
    stop_tokens=POINTER(c_int32),
    stop_token_count=c_size_t,
    **each(c_int32, "repeat_last_n no_repeat_ngram_size"),
    bad_words=POINTER(c_char_p),
    bad_word_count=c_size_t,
    allowed_tokens=POINTER(c_int32),
    allowed_token_count=c_size_t,
    lora=c_char_p,
    share=c_uint64,
    priority=c_int32,
    rerank=c_bool,
)
Usage = struct(
    "usage",
    **each(c_int32, "prompt_tokens cached_tokens generated_tokens"),
    **each(c_double, "first_token_seconds decode_seconds"),
    **each(c_int32, "drafted_tokens accepted_tokens"),
)
Event = struct(
    "event",
    kind=c_int,
    seconds=c_double,
    text=c_void_p,
    text_size=c_size_t,
    token=c_int32,
    logprob=c_float,
    top=POINTER(TokenValue),
    top_count=c_int32,
    finish=c_int,
    usage=Usage,
    embedding=POINTER(c_float),
    error=POINTER(Fault),
    call_index=c_int32,
    call_id=c_char * 24,
    call_is_whole=c_bool,
    stop_index=c_int32,
    score=c_float,
)
Segment = struct(
    "segment",
    **each(c_double, "start end"),
    text=c_char_p,
    tokens=POINTER(c_int32),
    token_count=c_size_t,
    window_start=c_double,
    **each(c_float, "mean_logprob no_speech_probability"),
)
Transcript = struct(
    "transcript",
    **each(c_char_p, "text language language_name"),
    is_translation=c_bool,
    temperature=c_float,
    seconds=c_double,
    segments=POINTER(Segment),
    segment_count=c_size_t,
    **each(c_int32, "prompt_tokens generated_tokens"),
)
Heard = CFUNCTYPE(c_bool, c_void_p, POINTER(Transcript), c_double)
Cancels = CFUNCTYPE(c_bool, c_void_p)
TranscribeOptions = struct(
    "transcribe_options",
    **each(c_char_p, "language prompt"),
    **each(c_bool, "translate timestamps"),
    temperature=c_float,
    has_seed=c_bool,
    seed=c_uint64,
    on_progress=Heard,
    cancels=Cancels,
    user=c_void_p,
    share=c_uint64,
)
Text = struct("text", text=c_char_p, size=c_size_t)
InputOptions = struct(
    "input_options",
    truncation=c_int,
    **each(c_int32, "max_tokens max_document_tokens"),
    **each(c_char_p, "prompt_name prompt"),
    dimensions=c_int32,
    lora=c_char_p,
    **each(c_void_p, "on_progress user"),
)

_fault, _size, _ids = POINTER(Fault), POINTER(c_size_t), POINTER(c_int32)
FUNCTIONS: dict[str, list[Any]] = {  # the result, and then the arguments
    "version": [c_char_p],
    "free": [None, c_void_p],
    "model_load": [c_void_p, c_char_p, POINTER(ModelOptions), _fault],
    "model_free": [None, c_void_p],
    "model_describe": [POINTER(ModelInfo), c_void_p],
    "tokenize": [_ids, c_void_p, c_char_p, c_size_t, c_uint, _size, _fault],
    "detokenize": [c_void_p, c_void_p, _ids, c_size_t, c_uint, _size, _fault],
    "apply_template": [POINTER(Prompt), c_void_p, POINTER(Conversation), _fault],
    "text_prompt": [POINTER(Prompt), c_void_p, Text, POINTER(InputOptions), _fault],
    "pair_prompt": [POINTER(Prompt), c_void_p, Text, Text, POINTER(InputOptions), _fault],
    "prompt_free": [None, POINTER(Prompt)],
    "request_defaults": [None, c_void_p, POINTER(RequestOptions)],
    "submit": [c_void_p, c_void_p, POINTER(Prompt), POINTER(RequestOptions), _fault],
    "request_next": [c_bool, c_void_p, c_int, POINTER(Event)],
    "request_free": [None, c_void_p],
    "transcribe": [
        POINTER(Transcript),
        c_void_p,
        POINTER(Audio),
        POINTER(TranscribeOptions),
        _fault,
    ],
    "transcript_free": [None, POINTER(Transcript)],
    "transcript_format": [c_void_p, POINTER(Transcript), c_char_p, _size, _fault],
}

try:
    lib = ctypes.CDLL(str(LIBRARY))
except OSError as cause:
    raise ImportError(
        f"cannot load ingle's library: {cause}. Install the package with pip, or set "
        "INGLE_LIBRARY_FOLDER to a build folder"
    ) from cause
for _name, (_result, *_arguments) in FUNCTIONS.items():
    _function = getattr(lib, f"ingle_{_name}")
    _function.restype, _function.argtypes = _result, _arguments
