"""The tiny models that every device is tested on. Each entry is arguments for checkpoints.tiny."""

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 512}
SLIDING = {"use_sliding_window": True, "sliding_window": 20}
ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
ODD_SIZES = {"hidden_size": 90, "intermediate_size": 77, "vocab_size": 301, "head_dim": 22}
DENSE = {
    "llama": {"family": "llama"},
    "llama-biases": {"family": "llama", "attention_bias": True, "mlp_bias": True},
    "llama-tied-f16": {"family": "llama", "tie_word_embeddings": True, "dtype": "float16"},
    "llama-odd": {"family": "llama", "num_attention_heads": 6, "dtype": "bfloat16"} | ODD_SIZES,
    "llama-ungrouped": {"family": "llama", "num_key_value_heads": 4, "rms_norm_eps": 1e-2},
    "mistral": {"family": "mistral", "sliding_window": 20},
    "mistral-one-kv-head": {"family": "mistral", "num_key_value_heads": 1, "head_dim": 128},
    "qwen2": {"family": "qwen2", "head_dim": 32, "tie_word_embeddings": True},
    "qwen2-late-windows": {"family": "qwen2", "max_window_layers": 2} | SLIDING,
    "qwen3": {"family": "qwen3"},
    "qwen3-bf16-sharded": {"family": "qwen3", "dtype": "bfloat16", "shard_size": "300KB"},
    "qwen3-one-layer": {"family": "qwen3", "num_hidden_layers": 1, "attention_bias": True},
    "qwen3-alternating": {"family": "qwen3", "layer_types": ALTERNATING} | SLIDING,
}

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "head_dim": 32,
    "v_head_dim": 96,
}
DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
}
GEMMA3 = {"layer_types": ALTERNATING, "sliding_window": 20, "query_pre_attn_scalar": 48}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ALTERNATING + ["full_attention"],
    "sliding_window": 20,
    "global_head_dim": 128,
    "final_logit_softcapping": 5.0,
    "vocab_size_per_layer_input": 320,
}
GEMMA4_SMALL = GEMMA4 | {
    "hidden_size_per_layer_input": 64,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_LARGE = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
}
GPT_OSS = {
    "sliding_window": 20,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "intermediate_size": 128,
    "swiglu_limit": 1.5,
}
LLAMA4 = {
    "num_hidden_layers": 4,
    "num_local_experts": 4,
    "intermediate_size": 64,
    "intermediate_size_mlp": 192,
    "attention_chunk_size": 24,
    "floor_scale": 16,
    "attn_scale": 0.5,
}
MINISTRAL3 = {
    "rope_parameters": YARN
    | {"rope_theta": 1e4, "factor": 64.0, ORIGINAL: 32, "llama_4_scaling_beta": 0.5}
}


def sections(pairs, **more):
    """The rotation of a model that also sees images, whose pairs are dealt to three axes."""
    rope = {"rope_type": "default", "mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
    return {"rope_parameters": rope | more}


GLM4V = {"head_dim": 32} | sections(8, partial_rotary_factor=0.5)
TEXT = {
    "gemma3_text": GEMMA3 | {"final_logit_softcapping": 5.0},
    "gemma4_text": GEMMA4_SMALL,
    "gemma4_text-experts": GEMMA4_LARGE,
    "glm": {},
    "glm4": {},
    "glm4_moe": GROUPED | {"use_qk_norm": True, "attention_bias": True, "n_shared_experts": 2},
    "glm4_moe_lite": LATENT,
    "glm4_moe_lite-direct": LATENT
    | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
    | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "gpt_oss": GPT_OSS,
    "llama4_text": LLAMA4,
    "ministral3": MINISTRAL3,
    "qwen2_moe": EXPERTS | SLIDING | {"head_dim": 32, "shared_expert_intermediate_size": 192},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED,
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_next": DELTA | SHARED,
}
MULTIMODAL = {
    "gemma3": GEMMA3 | {"dtype": "bfloat16"},
    "gemma4": GEMMA4_SMALL,
    "gemma4_unified": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm46v": GLM4V,
    "glm4v": GLM4V,
    "glm4v_moe": ROUTED | sections(16) | {"routed_scaling_factor": 2.5},
    "llama4": LLAMA4 | {"interleave_moe_layer_step": 2, "dtype": "bfloat16"},
    "mistral3": MINISTRAL3 | {"model_type": "ministral3"},
    "qwen2_5_vl": sections(16) | {"head_dim": 32},
    "qwen2_vl": sections(16) | {"head_dim": 32},
    "qwen3_5": DELTA | sections(8) | {"tie_word_embeddings": True},
    "qwen3_5_moe": DELTA | SHARED | sections(8),
    "qwen3_omni_moe": EXPERTS | sections(32),
    "qwen3_vl": sections(32),
    "qwen3_vl_moe": EXPERTS | sections(32) | {"tie_word_embeddings": False},
}
OTHERS = {
    name: {"family": name.partition("-")[0]} | settings
    for name, settings in (TEXT | MULTIMODAL).items()
}
MODELS = DENSE | OTHERS
# For where each model is costly. test_models.py checks that they have every form of every op.
COVERING = [
    "llama-biases", "llama-tied-f16", "llama-odd", "llama-ungrouped", "mistral",
    "mistral-one-kv-head", "gemma4_text", "gemma4_text-experts", "glm4_moe", "glm4_moe_lite-direct",
    "gpt_oss", "ministral3", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe", "llama4",
]  # fmt: skip


def with_every_expert(settings):
    """The same model, with a router that leaves no expert out."""
    keys = ["num_experts", "num_local_experts", "n_routed_experts"]
    count = next((settings[key] for key in keys if key in settings), 0)
    chosen = {"top_k_experts" if "top_k_experts" in settings else "num_experts_per_tok": count}
    groups = {"topk_group": settings["n_group"]} if "n_group" in settings else {}
    return settings | chosen | groups if count else settings
