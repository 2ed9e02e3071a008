"""Facts about published checkpoints: the settings in config.json that bear on the language model,
and the names and shapes of its tensors."""

SLIDING, FULL, LINEAR = ["sliding_attention"], ["full_attention"], ["linear_attention"]
ORIGINAL = "original_max_position_embeddings"
SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
SIZES += ["num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings"]


def decoder(model_type, *sizes, **more):
    """A size of None is left out."""
    stated = {key: size for key, size in zip(SIZES, sizes, strict=True) if size}
    return {"model_type": model_type} | stated | more


def wrapped(model_type, text, tied=False):
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": tied}


def experts(count, chosen, width, **more):
    sizes = {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
    return sizes | more


# fmt: off
QWEN = {"hidden_act": "silu", "rms_norm_eps": 1e-6}
UNTIED = {"tie_word_embeddings": False}
QWEN2 = QWEN | UNTIED | {"rope_theta": 1e6, "use_sliding_window": False}
QWEN3_MOE = QWEN | experts(128, 8, 768, decoder_sparse_step=1, mlp_only_layers=[]) | {
    "attention_bias": False, "norm_topk_prob": True,
}
DELTA = QWEN | {
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_value_head_dim": 128,
    "mlp_only_layers": [],
}
QWEN3_5 = DELTA | {
    "attention_bias": False, "attn_output_gate": True, "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
        "rope_theta": 10000000, "partial_rotary_factor": 0.25,
    },
}
GLM = {"attention_bias": True, "hidden_act": "silu", "partial_rotary_factor": 0.5}
GLM_SECTIONS = {"mrope_section": [8, 12, 12], "rope_type": "default"}
GLM_MOE = UNTIED | {
    "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "n_shared_experts": 1,
    "norm_topk_prob": True, "rms_norm_eps": 1e-5,
}
GLM_AIR = GLM | GLM_MOE | {
    "moe_intermediate_size": 1408, "n_routed_experts": 128, "num_experts_per_tok": 8,
    "routed_scaling_factor": 1.0,
}
GEMMA = {"attention_bias": False, "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6}
GEMMA4 = GEMMA | {
    "final_logit_softcapping": 30.0, "global_head_dim": 512, "tie_word_embeddings": True,
    "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        "full_attention": {
            "partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional",
        },
        "sliding_attention": {"rope_theta": 1e4, "rope_type": "default"},
    },
}
GEMMA4_LARGE = GEMMA4 | {
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0,
    "sliding_window": 1024, "use_bidirectional_attention": "vision", "use_double_wide_mlp": False,
}

CONFIGS = {
    "Mistral-7B-Instruct-v0.3": decoder(
        "mistral", 32768, 4096, 14336, 32, 32, 8, None, 32768, **UNTIED, sliding_window=None,
        rms_norm_eps=1e-5, rope_theta=1e6,
    ),
    # Without its quantization_config: the published weights are FP8.
    "Devstral-Small-2-24B-Instruct": wrapped("mistral3", decoder(
        "ministral3", 131072, 5120, 32768, 40, 32, 8, 128, 393216, sliding_window=None,
        rms_norm_eps=1e-5, rope_parameters={
            "beta_fast": 32.0, "beta_slow": 1.0, "factor": 48.0, "llama_4_scaling_beta": 0.1,
            "mscale": 1.0, "mscale_all_dim": 1.0, ORIGINAL: 8192, "rope_theta": 1e8,
            "rope_type": "yarn", "type": "yarn",
        },
    )),
    "Llama-4-Scout-17B-16E": wrapped("llama4", decoder(
        "llama4_text", 202048, 5120, 8192, 48, 40, 8, 128, 262144, attention_bias=False,
        attention_chunk_size=8192, attn_scale=0.1, attn_temperature_tuning=4, floor_scale=8192,
        interleave_moe_layer_step=1, intermediate_size_mlp=16384, moe_layers=list(range(48)),
        no_rope_layers=[1, 1, 1, 0] * 12, num_experts_per_tok=1, num_local_experts=16,
        rms_norm_eps=1e-5, rope_theta=5e5, use_qk_norm=True, rope_scaling={
            "factor": 8.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0, ORIGINAL: 8192,
            "rope_type": "llama3",
        },
    )),
    "Qwen2.5-7B-Instruct": decoder(
        "qwen2", 152064, 3584, 18944, 28, 28, 4, None, 32768, **QWEN2, max_window_layers=28,
        sliding_window=131072,
    ),
    "Qwen2-VL-2B-Instruct": decoder(
        "qwen2_vl", 151936, 1536, 8960, 28, 12, 2, None, 32768, max_window_layers=28,
        **QWEN2 | {"tie_word_embeddings": True}, sliding_window=32768,
        rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
    ),
    "Qwen2.5-VL-7B-Instruct": decoder(
        "qwen2_5_vl", 152064, 3584, 18944, 28, 28, 4, None, 128000, **QWEN2, max_window_layers=28,
        sliding_window=32768, rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
    ),
    "Qwen1.5-MoE-A2.7B-Chat": decoder(
        "qwen2_moe", 151936, 2048, 5632, 24, 16, 16, None, 32768, **QWEN2, **experts(60, 4, 1408),
        decoder_sparse_step=1, max_window_layers=21, norm_topk_prob=False,
        shared_expert_intermediate_size=5632, sliding_window=32768,
    ),
    "Qwen3-8B": decoder(
        "qwen3", 151936, 4096, 12288, 36, 32, 8, None, 40960, **QWEN2, attention_bias=False,
        max_window_layers=36, rope_scaling=None, sliding_window=None,
    ),
    "Qwen3-VL-8B-Instruct": wrapped("qwen3_vl", decoder(
        "qwen3_vl_text", 151936, 4096, 12288, 36, 32, 8, 128, 262144, **QWEN, rope_theta=5000000,
    )),
    "Qwen3-30B-A3B": decoder(
        "qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, 40960, **QWEN2 | QWEN3_MOE,
        max_window_layers=48, rope_scaling=None, sliding_window=None,
    ),
    "Qwen3-VL-30B-A3B-Instruct": wrapped("qwen3_vl_moe", decoder(
        "qwen3_vl_moe_text", 151936, 2048, 6144, 48, 32, 4, 128, 262144, **QWEN3_MOE,
        rope_theta=5000000,
    )),
    "Qwen3-Omni-30B-A3B-Instruct": {
        "model_type": "qwen3_omni_moe",
        "thinker_config": wrapped("qwen3_omni_moe_thinker", decoder(
            "qwen3_omni_moe_text", 152064, 2048, 768, 48, 32, 4, 128, 65536, **QWEN2 | QWEN3_MOE,
            shared_expert_intermediate_size=0, sliding_window=None, use_qk_norm=True,
            rope_scaling={
                "interleaved": True, "mrope_interleaved": True, "mrope_section": [24, 20, 20],
                "rope_type": "default", "type": "default",
            },
        )),
    },
    "Qwen3-Next-80B-A3B": decoder(
        "qwen3_next", 151936, 2048, 5120, 48, 16, 2, 256, 262144, **DELTA, **UNTIED,
        **experts(512, 10, 512), decoder_sparse_step=1, norm_topk_prob=True,
        partial_rotary_factor=0.25, rope_scaling=None, rope_theta=10000000,
        shared_expert_intermediate_size=512, use_sliding_window=False,
    ),
    "Qwen3.5-9B": wrapped("qwen3_5", decoder(
        "qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 256, 262144, **QWEN3_5,
        layer_types=(LINEAR * 3 + FULL) * 8,
    )),
    "Qwen3.5-35B-A3B": wrapped("qwen3_5_moe", decoder(
        "qwen3_5_moe_text", 248320, 2048, None, 40, 16, 2, 256, 262144, **QWEN3_5,
        **experts(256, 8, 512), layer_types=(LINEAR * 3 + FULL) * 10,
        shared_expert_intermediate_size=512,
    )),
    "gemma-3-4b-it": {"model_type": "gemma3", "text_config": decoder(
        "gemma3_text", 262208, 2560, 10240, 34, 8, 4, 256, 131072, **GEMMA,
        attn_logit_softcapping=None, final_logit_softcapping=None, query_pre_attn_scalar=256,
        rope_local_base_freq=1e4, rope_scaling={"factor": 8.0, "rope_type": "linear"},
        rope_theta=1e6, sliding_window=1024, sliding_window_pattern=6,
    )},
    "gemma-4-E2B": wrapped("gemma4", tied=True, text=decoder(
        "gemma4_text", 262144, 1536, 6144, 35, 8, 1, 256, 131072, **GEMMA4, attention_k_eq_v=False,
        enable_moe_block=False, hidden_size_per_layer_input=256, num_kv_shared_layers=20,
        layer_types=(SLIDING * 4 + FULL) * 7, sliding_window=512, use_bidirectional_attention=None,
        use_double_wide_mlp=True,
    )),
    "gemma-4-26B-A4B": wrapped("gemma4", tied=True, text=decoder(
        "gemma4_text", 262144, 2816, 2112, 30, 16, 8, 256, 262144, **GEMMA4_LARGE,
        enable_moe_block=True, layer_types=(SLIDING * 5 + FULL) * 5, moe_intermediate_size=704,
        num_experts=128, num_global_key_value_heads=2, top_k_experts=8,
    )),
    "gemma-4-31B-it": wrapped("gemma4", tied=True, text=decoder(
        "gemma4_text", 262144, 5376, 21504, 60, 32, 16, 256, 262144, **GEMMA4_LARGE,
        enable_moe_block=False, layer_types=(SLIDING * 5 + FULL) * 10, num_experts=None,
        num_global_key_value_heads=4, top_k_experts=None,
    )),
    "glm-4-9b-chat-hf": decoder(
        "glm", 151552, 4096, 13696, 40, 32, 2, 128, 131072, **GLM, **UNTIED,
        rms_norm_eps=1.5625e-7, rope_theta=1e4,
    ),
    "GLM-4-9B-0414": decoder(
        "glm4", 151552, 4096, 13696, 40, 32, 2, 128, 32768, partial_rotary_factor=0.5,
        rms_norm_eps=1e-5, rope_theta=1e4,
    ),
    "GLM-4.1V-9B-Thinking": decoder(
        "glm4v", None, 4096, 13696, 40, 32, 2, None, 65536, **GLM, rms_norm_eps=1e-5,
        rope_scaling=GLM_SECTIONS | {"type": "default"}, rope_theta=1e4,
    ),
    "GLM-4.5-Air": decoder(
        "glm4_moe", 151552, 4096, 10944, 46, 96, 8, 128, 131072, **GLM_AIR,
        num_nextn_predict_layers=1, rope_scaling=None, rope_theta=1000000,
    ),
    "GLM-4.5V": wrapped("glm4v_moe", decoder(
        "glm4v_moe_text", 151552, 4096, 10944, 46, 96, 8, 128, 65536, **GLM_AIR, use_qk_norm=False,
        rope_parameters=GLM_SECTIONS | {"partial_rotary_factor": 0.5, "rope_theta": 1e4},
    )),
    "GLM-4.7-Flash": decoder(
        "glm4_moe_lite", 154880, 2048, 10240, 47, 20, 20, None, 202752, **GLM_MOE,
        attention_bias=False, moe_intermediate_size=1536, topk_method="noaux_tc",
        n_routed_experts=64, routed_scaling_factor=1.8, num_experts_per_tok=4,
        num_nextn_predict_layers=1, partial_rotary_factor=1.0, rope_scaling=None,
        rope_theta=1000000, q_lora_rank=768, kv_lora_rank=512, qk_nope_head_dim=192,
        qk_rope_head_dim=64, v_head_dim=256,
    ),
    "gpt-oss-20b": decoder(
        "gpt_oss", 201088, 2880, 2880, 24, 64, 8, 64, 131072, **UNTIED, attention_bias=True,
        experts_per_token=4, layer_types=(SLIDING + FULL) * 12, num_experts_per_tok=4,
        num_local_experts=32, quantization_config={"quant_method": "mxfp4"}, rms_norm_eps=1e-5,
        rope_theta=150000, sliding_window=128, swiglu_limit=7.0, rope_scaling={
            "beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, ORIGINAL: 4096,
            "rope_type": "yarn", "truncate": False,
        },
    ),
}
# fmt: on

# The billions of parameters that the makers state, where a model's name does not give them. Such
# figures are rounded, and may count encoders or leave out the embeddings.
BILLIONS = {
    "Llama-4-Scout-17B-16E": 109,
    "Qwen1.5-MoE-A2.7B-Chat": 14.3,
    "Qwen2-VL-2B-Instruct": 1.5,  # its language model
    "gemma-4-E2B": 5.1,
    "GLM-4.5-Air": 106,
    "GLM-4.5V": 106,
    "GLM-4.7-Flash": 30,
}

# ---- Tensors, as {name: shape} ----


def within(prefix, tensors):
    return {f"{prefix}.{name}": shape for name, shape in tensors.items()}


def weights(**shapes):
    return {f"{module}.weight": shape for module, shape in shapes.items()}


def each(module, numbers, tensors):
    return {f"{module}.{n}.{name}": shape for n in numbers for name, shape in tensors.items()}


def mlp(hidden, width):
    return weights(gate_proj=[width, hidden], up_proj=[width, hidden], down_proj=[hidden, width])


def attention(hidden, queries, keys, norm=None, biases=()):
    found = weights(q_proj=[queries, hidden], k_proj=[keys, hidden], v_proj=[keys, hidden])
    found |= weights(o_proj=[hidden, queries])
    found |= weights(q_norm=[norm], k_norm=[norm]) if norm else {}
    found |= {f"{part}_proj.bias": found[f"{part}_proj.weight"][:1] for part in biases}
    return within("self_attn", found)


def body(prefix, vocabulary, hidden, layers, *parts, head="lm_head"):
    """Each part is some layers' numbers, and the tensors that those have."""
    norms = weights(input_layernorm=[hidden], post_attention_layernorm=[hidden])
    found = weights(embed_tokens=[vocabulary, hidden], norm=[hidden])
    for numbers, tensors in [(range(layers), norms), *parts]:
        found |= each("layers", numbers, tensors)
    return within(prefix, found) | ({f"{head}.weight": [vocabulary, hidden]} if head else {})


def routed(count, hidden, width, fused=None):
    stack = within("experts", fused) if fused else each("experts", range(count), mlp(hidden, width))
    return within("mlp", stack | weights(gate=[count, hidden]))


def qwen3_moe(prefix, vocabulary, fused=None, **head):
    layer = attention(2048, 4096, 512, 128) | routed(128, 2048, 768, fused)
    return body(prefix, vocabulary, 2048, 48, (range(48), layer), **head)


def hybrid(prefix, vocabulary, layers, projections, mixture):
    linear = weights(**projections, conv1d=[8192, 1, 4], norm=[128], out_proj=[2048, 4096])
    linear = within("linear_attn", linear | {"A_log": [32], "dt_bias": [32]})
    full = attention(2048, 4096, 512, 256) | {"self_attn.q_proj.weight": [8192, 2048]}
    shared = within("shared_expert", mlp(2048, 512)) | weights(shared_expert_gate=[1, 2048])
    parts = [([layer], linear if (layer + 1) % 4 else full) for layer in range(layers)]
    parts.append((range(layers), mixture | within("mlp", shared)))
    return body(prefix, vocabulary, 2048, layers, *parts)


def qwen3_5():
    projections = {"in_proj_qkv": [8192, 2048], "in_proj_z": [4096, 2048]}
    projections |= {"in_proj_a": [32, 2048], "in_proj_b": [32, 2048]}
    fused = {"gate_up_proj": [256, 1024, 2048], "down_proj": [256, 2048, 512]}
    return hybrid("model.language_model", 248320, 40, projections, routed(256, 2048, 512, fused))


def qwen3_next():
    projections = {"in_proj_qkvz": [12288, 2048], "in_proj_ba": [64, 2048]}
    return hybrid("model", 151936, 48, projections, routed(512, 2048, 512))


def glm_moe(prefix, vocabulary, hidden, layers, mixer, dense, count, width):
    sparse = routed(count, hidden, width) | {"mlp.gate.e_score_correction_bias": [count]}
    sparse |= within("mlp.shared_experts", mlp(hidden, width))
    parts = (range(layers), mixer), ([0], within("mlp", mlp(hidden, dense)))
    return body(prefix, vocabulary, hidden, layers, *parts, (range(1, layers), sparse))


def glm_flash():
    latent = weights(kv_a_proj_with_mqa=[576, 2048], kv_a_layernorm=[512], kv_b_proj=[8960, 512])
    latent |= weights(q_a_proj=[768, 2048], q_a_layernorm=[768], q_b_proj=[5120, 768])
    latent = within("self_attn", latent | weights(o_proj=[2048, 5120]))
    return glm_moe("model", 154880, 2048, 47, latent, 10240, 64, 1536)


def glm_v():
    mixer = attention(4096, 12288, 1024, biases="qkv")
    return glm_moe("model.language_model", 151552, 4096, 46, mixer, 10944, 128, 1408)


def gpt_oss():
    layer = attention(2880, 4096, 512, biases="qkvo") | {"self_attn.sinks": [64]}
    layer |= {"mlp.router.weight": [32, 2880], "mlp.router.bias": [32]}
    for part, rows in [("mlp.experts.gate_up_proj", 5760), ("mlp.experts.down_proj", 2880)]:
        layer |= {f"{part}_blocks": [32, rows, 90, 16], f"{part}_scales": [32, rows, 90]}
        layer |= {f"{part}_bias": [32, rows]}
    return body("model", 201088, 2880, 24, (range(24), layer))


def gemma4():
    common = weights(pre_feedforward_layernorm=[5376], post_feedforward_layernorm=[5376])
    common |= within("mlp", mlp(5376, 21504)) | {"layer_scalar": [1]}
    sliding, full = attention(5376, 8192, 4096, 256), attention(5376, 16384, 2048, 512)
    del full["self_attn.v_proj.weight"]
    parts = [([layer], common | (sliding if (layer + 1) % 6 else full)) for layer in range(60)]
    return body("model.language_model", 262144, 5376, 60, *parts, head=None)


TRANSPOSED = {"gate_up_proj": [128, 2048, 1536], "down_proj": [128, 768, 2048]}
TENSORS = {
    "Qwen3-30B-A3B": lambda: qwen3_moe("model", 151936),
    "Qwen3-VL-30B-A3B-Instruct": lambda: qwen3_moe("model.language_model", 151936, TRANSPOSED),
    "Qwen3-Omni-30B-A3B-Instruct": lambda: qwen3_moe(
        "thinker.model", 152064, head="thinker.lm_head"
    ),
    "Qwen3-Next-80B-A3B": qwen3_next,
    "Qwen3.5-35B-A3B": qwen3_5,
    "gemma-4-31B-it": gemma4,
    "GLM-4.5V": glm_v,
    "GLM-4.7-Flash": glm_flash,
    "gpt-oss-20b": gpt_oss,
}
