"""Adapters against PEFT and mlx-lm, beside each other in a batch, and merged."""

import json

import numpy as np
import pytest

from adapters import (
    PEFT_FILE,
    changed,
    expected,
    mlx_adapter,
    peft_adapter,
    plain_adapter,
    tensors_of,
)
from checkpoints import edited, made, mlx_copy, read_config, tiny, transformers_logits
from families import MODELS
from forward import (
    IDS,
    Limit,
    assert_within,
    clear_of_ties,
    info,
    logits,
    refusal,
    run_driver,
    shown,
    worst_error,
)
from library import Refused, library
from oracles import remembered
from support import INGLE, attempt, output, slow_but_for

TOLERANCE = 2e-4
CPU_LIMIT = Limit(2e-6, 6e-6)
ENDS = ("embed_tokens", "lm_head")
# Each has modules, or an order of rows, that those before it lack.
FAMILIES = [
    "llama-biases", "llama-odd", "gemma4_text", "gemma4_text-experts", "glm4", "glm4_moe",
    "glm4_moe_lite", "glm4_moe_lite-direct", "gpt_oss", "llama4_text", "qwen2_moe", "qwen3_5_text",
    "qwen3_next", "gemma3", "qwen3_vl", "qwen3_omni_moe",
]  # fmt: skip
PATTERNS = {"rank_pattern": {"q_proj": 7, r"layers\.1\..*_proj": 2, "_proj": 9}}
PATTERNS |= {"alpha_pattern": {r"^model\.layers\.2\.mlp\.up_proj": 20, "v_proj": 1.5}}
VARIANTS = {
    "patterns": ("llama", PATTERNS),
    "rslora": ("llama", PATTERNS | {"use_rslora": True}),
    "one-part": ("llama", {"only": ["1.self_attn.v_proj", "0.mlp.gate_proj"]}),
    "dora": ("llama-biases", {"use_dora": True, "also": ["lm_head"]}),
    "dora-fused": ("glm4", {"use_dora": True}),
    "dora-shared-expert": ("qwen3_next", {"use_dora": True}),
    "lora-bias": ("llama-biases", {"lora_bias": True}),
    "lora-bias-latent": ("glm4_moe_lite", {"lora_bias": True, "only": ["kv_b_proj"]}),
    "ends": ("llama", {"also": ENDS}),
    "tied-embedding": ("qwen2", {"also": ENDS[:1]}),
    "tied-head": ("qwen2", {"also": ENDS[1:]}),
    "tied-together": ("qwen2", {"also": ENDS[:1], "ensure_weight_tying": True}),
    "scaled-tables": ("gemma4_text", {"also": ["embed_tokens", "embed_tokens_per_layer"]}),
}
WHOLE = {
    "saved-ends": ("llama", {"modules_to_save": [*ENDS, "norm"]}),
    "saved-tied-embedding": ("qwen2", {"modules_to_save": ["embed_tokens"]}),
    "saved-tied-head": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "saved-tied-together": ("qwen2", {"modules_to_save": [ENDS[0]], "ensure_weight_tying": True}),
    "saved-biases": ("llama-biases", {"bias": "all"}),
}
MLX = {
    "plain": ("qwen3", {}),
    "dora": ("qwen3", {"kind": "dora"}),
    "embedding": ("qwen2", {"keys": ["model.embed_tokens", "self_attn.q_proj"]}),
}
BOTH = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
FUSED = {
    "qwen3_next": BOTH | {"rank_pattern": {"gate_up_proj": 3}, "alpha_pattern": {"down_proj": 9}},
    "qwen3_moe": {"target_parameters": ["mlp.gate.weight", "mlp.experts.down_proj"]},
    "glm4_moe_lite": {"target_modules": "all-linear"},
    "qwen3_5_moe_text": {"target_modules": "all-linear"},
    "gpt_oss": BOTH,
    "llama4_text": BOTH,
    "gemma4_text-experts": BOTH,
    "qwen3_vl_moe": BOTH,
}
pytestmark = pytest.mark.filterwarnings("ignore::Warning:peft")


def model(name):
    return tiny(**MODELS[name])


def variant(name):
    family, settings = (VARIANTS | WHOLE)[name]
    return model(family), peft_adapter(model(family), **settings)


def assert_matches(base, adapter, tolerance=TOLERANCE, **settings):
    got = logits(base, lora=adapter, **settings)
    truth = expected(adapter)[:, : got.shape[1]]  # a GGUF file of Gemma lacks the unused tokens
    error = worst_error(got, truth)
    print(f"log-probabilities are off by {error:.2g}")
    assert error < tolerance < worst_error(logits(base), truth) / 100


def assert_cpu_agrees(base, adapter):
    ids = clear_of_ties(base, IDS[:30], lora=adapter)
    fast = logits(base, ids, lora=adapter, device="cpu")
    assert_within(CPU_LIMIT, fast, logits(base, ids, lora=adapter))


def assert_shares_a_batch(base, adapter, other):
    """On the CPU, each sequence has the bits that it has alone."""
    mixed = {"lora": f"{other},{adapter}", "mates": 4, "chunk": 7, "device": "cpu", "threads": 2}
    alone = logits(base, IDS[:30], lora=adapter, device="cpu", threads=1)
    assert (logits(base, IDS[:30], pick=2, **mixed) == alone).all()
    assert (logits(base, IDS[:30], pick=0, **mixed) == logits(base, IDS[:30], device="cpu")).all()


@pytest.mark.parametrize("name", slow_but_for(FAMILIES, ["glm4_moe_lite", "qwen3_next"]))
def test_each_family(name):
    base = model(name)
    adapter = peft_adapter(base)
    assert_matches(base, adapter)
    assert_cpu_agrees(base, adapter)
    assert_shares_a_batch(base, adapter, adapter)


@pytest.mark.parametrize("name", slow_but_for(VARIANTS, ["patterns", "dora", "ends"]))
def test_each_variant(name):
    base, adapter = variant(name)
    assert_matches(base, adapter)
    assert_shares_a_batch(base, adapter, peft_adapter(base))


@pytest.mark.parametrize("name", slow_but_for(WHOLE, ["saved-tied-embedding"]))
def test_whole_tensors_serve_only_an_adapter_that_every_request_gets(name):
    base, adapter = variant(name)
    assert_matches(base, adapter)
    assert "it replaces all of" in refusal(base, lora=adapter, pick=1)


@pytest.mark.parametrize("case", slow_but_for(MLX, ["plain"]))
def test_mlx_adapters_on_a_quantized_base(case):
    name, settings = MLX[case]
    base = mlx_copy(model(name))
    adapter = mlx_adapter(base, **settings)
    assert_matches(base, adapter)
    assert_shares_a_batch(base, adapter, adapter)


@pytest.mark.slow
def test_a_quantized_shared_expert_keeps_its_bits():
    base = model("qwen3_next")
    adapters = f"{peft_adapter(base)},{variant('dora-shared-expert')[1]}"
    settings = {"device": "cpu", "quantize": 4}
    got = logits(base, lora=adapters, pick=0, mates=2, **settings)
    assert (got == logits(base, **settings)).all()


def test_only_what_is_adapted_changes_the_program():
    base, adapter = variant("one-part")
    before = shown(base, show="ops").decode().split("\n")
    after = shown(base, show="ops", lora=adapter).decode().split("\n")
    assert [line for line in after if line not in before] == ["LORA 1", "GATE 1", "LORA 2"]
    added = sum(values.nbytes for values in tensors_of(adapter).values())
    assert info(base, lora=adapter)["weight_bytes"] == info(base)["weight_bytes"] + added
    assert info(base, lora=adapter, layers=1)["layers"] == 1


def test_a_saved_embedding_is_the_base_s_own_unless_it_differs(tmp_path):
    base, adapter = variant("ends")
    name = "base_model.model.model.embed_tokens.base_layer.weight"
    info(mlx_copy(base), lora=adapter, pick=1)
    table = tensors_of(adapter)[name]
    table[IDS[0]] *= -1
    other = changed(adapter, tmp_path, {name: table})
    assert "it replaces all of embed_tokens.weight" in refusal(base, lora=other, pick=1)
    assert worst_error(logits(base, lora=other)[:1], expected(adapter)[:1]) > 0.1


def test_every_way_to_name_and_to_store_one(tmp_path):
    base, adapter = variant("patterns")
    for file in [PEFT_FILE, "adapter_config.json"]:
        assert (logits(base, lora=adapter / file) == logits(base, lora=adapter)).all()
    tensors = tensors_of(adapter)
    halves = {
        name.replace(".weight", ".default.weight"): np.float16(it) for name, it in tensors.items()
    }
    copy = changed(adapter, tmp_path, dict.fromkeys(tensors) | halves)
    config = copy / "adapter_config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b", ", b",\r\n"))
    assert 0 < worst_error(logits(base, lora=copy), logits(base, lora=adapter)) < 0.02


# ---- Refusals -----------------------------------------------------------------------------------

V_PROJ = "base_model.model.model.layers.1.self_attn.v_proj"
A, B = f"{V_PROJ}.lora_A.weight", f"{V_PROJ}.lora_B.weight"


def ones(*shape):
    return np.ones(shape, np.float32)


def pair(module):
    return {f"{module}.lora_A.weight": ones(4, 128), f"{module}.lora_B.weight": ones(128, 4)}


@pytest.mark.parametrize(
    "tensors, settings, cause",
    [
        ({B: ones(96, 4)}, {}, "v_proj of the shape [96, 128], but the model's is [128, 128]"),
        ({A: ones(4, 96)}, {}, "use the model that it was trained on, the/base"),
        ({B: None}, {}, "v_proj.lora_A.weight, but not both factors"),
        ({B: ones(128, 3)}, {}, "are not those of two factors"),
        ({A: ones(4, 128) * np.inf}, {}, "v_proj.lora_A.weight has values that are not finite"),
        ({A: np.int8(ones(4, 128))}, {}, "has the type I8"),
        ({A: ones(1025, 128), B: ones(128, 1025)}, {}, "has rank 1025, and the limit is 1024"),
        ({A.replace(".weight", ".default.weight"): ones(4, 128)}, {}, "are for the same place"),
        ({f"{V_PROJ}.lora_magnitude_vector": ones(3)}, {}, "one value for each of 128 outputs"),
        (pair("model.layers.3.mlp.up_proj"), {}, "3.mlp.up_proj, of the shape [128, 128], which"),
        (pair("model.layers.0.self_attn.qkv_proj"), {}, "which is no matrix of the model"),
        (pair("model.layers.0.mlp.experts.2.up_proj"), {}, "it adapts layers.0.mlp.experts.2"),
        ({"base_model.model.score.weight": ones(2, 128)}, {}, "score.weight, for which the model"),
        ({"lm_head.weight": ones(322, 128)}, {}, "[322, 128], but the model's is [320, 128]"),
        ({}, {"r": 8}, "has rank 4, but adapter_config.json gives it 8"),
        ({}, {"lora_alpha": "high"}, "lora_alpha"),
        ({}, {"alpha_pattern": {"(": 1}}, 'the pattern "(" is not a regular expression'),
        ({}, {"rank_pattern": dict.fromkeys(range(4097), 1)}, "limited to 4096 patterns"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "it changes the base model's weights"),
        ({}, {"layer_replication": [[0, 2]]}, "layer_replication"),
        ({}, {"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({}, {"trainable_token_indices": [5]}, "trainable_token_indices"),
    ],
)  # fmt: skip
def test_what_cannot_be_used_is_named(tmp_path, tensors, settings, cause):
    base, adapter = variant("one-part")
    other = changed(adapter, tmp_path, tensors, base_model_name_or_path="the/base", **settings)
    said = refusal(base, lora=other)
    assert said.startswith(f"cannot use the adapter {tmp_path}: ") and cause in said


def test_what_is_no_adapter_is_named(tmp_path):
    base, adapter = variant("one-part")
    assert "it is a whole model" in refusal(base, lora=base)
    assert "it has no adapter_model.safetensors" in refusal(base, lora=tmp_path)
    (tmp_path / "adapter_model.bin").write_bytes(b"PK\3\4")
    assert "PyTorch pickle" in refusal(base, lora=tmp_path)
    (tmp_path / PEFT_FILE).write_bytes((adapter / PEFT_FILE).read_bytes())
    assert "there is no adapter_config.json" in refusal(base, lora=tmp_path)
    (tmp_path / PEFT_FILE).write_bytes((adapter / PEFT_FILE).read_bytes()[:-1])
    assert "truncated" in refusal(base, lora=tmp_path)
    only_vision = dict.fromkeys(tensors_of(adapter)) | pair("model.visual.blocks.0.attn.qkv")
    said = refusal(base, lora=changed(adapter, tmp_path, only_vision))
    assert "no tensor for the language model" in said


@pytest.mark.parametrize("experts", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_memory_may_run_out_anywhere(experts):
    base, adapter = variant("dora-shared-expert")
    adapter = peft_adapter(base, **FUSED["qwen3_next"]) if experts else adapter
    for count in range(0, 10**5, 23):
        done = run_driver(base, show="info", lora=adapter, fail=count, threads=1)
        if done.returncode == 0:
            break
        assert "out of memory" in done.stderr
    assert count > 0


# ---- Merging ------------------------------------------------------------------------------------


def merged(base, adapter, folder, *flags):
    output(INGLE, "quantize", base, "--lora", adapter, "-o", folder, "-t", 1, *flags)
    return folder


MERGED = ["patterns", "dora", "dora-fused", "ends", "tied-embedding", "tied-head", "tied-together"]


@pytest.mark.parametrize("name", slow_but_for([*MERGED, *WHOLE], ["dora", "tied-embedding"]))
def test_merging_to_floats(name, tmp_path):
    base, adapter = variant(name)
    folder = merged(base, adapter, tmp_path / "merged", "--format", "none")
    assert worst_error(logits(folder), expected(adapter)) < TOLERANCE


@pytest.mark.slow
def test_transformers_reads_what_is_merged_to_floats(tmp_path):
    base, adapter = variant("tied-head")
    folder = merged(base, adapter, tmp_path / "merged", "--format", "none")
    assert worst_error(remembered(transformers_logits, folder, IDS), expected(adapter)) < TOLERANCE


@pytest.mark.slow
def test_a_head_stays_tied_where_mlx_adapts_it_with_the_embedding(tmp_path):
    base = mlx_copy(model("qwen2"))
    adapter = mlx_adapter(base, keys=["model.embed_tokens", "self_attn.q_proj"])
    folder = merged(base, adapter, tmp_path / "merged", "--format", "none")
    assert worst_error(logits(folder), expected(adapter)) < TOLERANCE
    assert read_config(folder)["tie_word_embeddings"]


@pytest.mark.slow
def test_mlx_adapts_quantized_experts(tmp_path):
    floats = model("qwen3_moe")
    base = mlx_copy(made("moe", floats.name, lambda to: edited(floats, to, num_experts=8)))
    adapter = mlx_adapter(base, layers=3)
    assert_matches(base, adapter)
    assert_shares_a_batch(base, adapter, adapter)
    folder = merged(base, adapter, tmp_path / "merged", "--format", "none")
    assert worst_error(logits(folder), expected(adapter)) < TOLERANCE


@pytest.mark.parametrize("name", slow_but_for(FUSED, ["qwen3_next"]))
def test_fused_experts(name, tmp_path):
    base = model(name)
    adapter = peft_adapter(base, **FUSED[name])
    assert_matches(base, adapter)
    assert_cpu_agrees(base, adapter)
    assert_shares_a_batch(base, adapter, plain_adapter(base, tmp_path / "other", 5, experts=True))
    folder = merged(base, adapter, tmp_path / "merged", "--format", "none")
    assert worst_error(logits(folder), expected(adapter)) < TOLERANCE


@pytest.mark.slow
def test_a_lone_square_tensor_of_experts_is_refused_where_it_may_be_flipped():
    base = model("gpt_oss")
    assert_matches(base, peft_adapter(base, target_parameters=["experts.down_proj"]))
    base = model("qwen3_moe")
    adapter = peft_adapter(base, target_parameters=["experts.gate_up_proj"])
    assert "one square tensor of layers.0.mlp.experts" in refusal(base, lora=adapter)


@pytest.mark.parametrize("flags", [[], ["--calibration", "TEXT", "--rotate"]], ids=["plain", "fit"])
@pytest.mark.parametrize("bits", slow_but_for([0, 8], [8]))
def test_merging_and_quantizing(tmp_path, bits, flags):
    base, adapter = variant("one-part")
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 3)
    flags = [tmp_path / "text" if flag == "TEXT" else flag for flag in flags]
    base = mlx_copy(base, bits) if bits else base
    folder = merged(base, adapter, tmp_path / "merged", "--bits", 8, *flags)
    assert info(folder)["format"].startswith("8-bit")
    error = worst_error(logits(folder), expected(adapter))
    assert error < worst_error(logits(base), expected(adapter)) / 4


def test_a_merge_that_would_leave_something_out_writes_nothing(tmp_path):
    base, adapter = variant("lora-bias")
    done = attempt(INGLE, "quantize", base, "--lora", adapter, "-o", tmp_path / "merged")
    assert done.returncode == 1 and "lora_bias" in done.stderr and not list(tmp_path.iterdir())


# ---- The library --------------------------------------------------------------------------------


def test_a_sequence_has_its_adapter():
    base, adapter = variant("patterns")
    with library(base, device="reference", loras={"a": adapter}) as api:
        for name, truth in [(None, logits(base)), ("a", expected(adapter))]:
            api.begin(lora=name)
            api.feed(tokens=IDS)
            assert worst_error(np.float32([api.logits().logits]), truth[-1:]) < TOLERANCE
        with pytest.raises(Refused, match='no adapter "b"; there are: a'):
            api.begin(lora="b")


@pytest.mark.threads
def test_answers_do_not_depend_on_company_or_preemption():
    base = model("llama")
    loras = {"a": variant("patterns")[1], "b": variant("ends")[1]}
    common = {"tokens": IDS[:40], "max_tokens": 30, "temperature": 0, "ignore_eos": True}
    requests = [common | {"lora": name, "logprobs": True} for name in [None, *loras] * 2]
    options = {"loras": loras, "device": "cpu", "max_model_len": 80}

    def results(replies):
        return [tuple(event.logprob for event in reply.of("token")) for reply in replies]

    with library(base, **options, threads=1) as api:
        alone = results([api.complete(**one, cache_scope=at) for at, one in enumerate(requests)])
        cache_bytes = int(200 * api.info.cache_bytes_per_token)
    assert len(set(alone)) == 3
    with library(base, **options, threads=2, kv_cache_bytes=cache_bytes) as api:
        assert results(api.together(requests)) == alone and api.stats().preemptions


# ---- Commands -----------------------------------------------------------------------------------


def test_run_and_eval_apply_it(tmp_path):
    base, adapter = variant("patterns")
    folder = merged(base, adapter, tmp_path / "merged", "--format", "none")
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog.")
    ask = [INGLE, "run", "Hi", "--temperature", 0, "--max-tokens", 12, "--device", "cpu", "-m"]
    answer = output(*ask, base, "--lora", adapter)
    assert output(*ask, base) != answer == output(*ask, folder)
    assert output(*ask, base, "--lora", f"mine={adapter}") == answer
    twice = attempt(*ask, base, "--lora", adapter, "--lora", adapter)
    assert twice.returncode == 2 and "may be given once" in twice.stderr
    missing = attempt(*ask, base, "--lora", tmp_path / "absent")
    assert missing.returncode == 1 and f"the adapter {tmp_path}/absent" in missing.stderr
    measure = [INGLE, "eval", base, "--text", tmp_path / "text", "--reference", folder, "--json"]
    assert json.loads(output(*measure, "--lora", adapter))["kl"] < 1e-4
    assert json.loads(output(*measure))["kl"] > 0.01
