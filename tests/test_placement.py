"""Where a model goes, against the cards of tests/mocks/libcuda.c, which compute nothing."""

import json
import re

import pytest

import draft_heads
from adapters import plain_adapter
from checkpoints import edited, read_config, tiny
from families import MODELS
from gpu_images import SMALL, about_images
from gpus import speaker
from serving import TEXT, serve, until
from splits import STEPS, inspect, tight_cap
from support import INGLE, attempt, output, slow_but_for
from test_cuda_host import fake, pytestmark, verdicts, with_kernels  # noqa: F401
from vision_checkpoints import seeing

pytestmark = [pytestmark, with_kernels]

DENSE = "shape:qwen3-4b"  # of 36 layers and 2.3 GB
MIB = 2**20


def cards(first, *others):
    """With so many MiB free."""
    more = {"FAKE_CUDA_OTHERS": " ".join(map(str, others)), "FAKE_CUDA_PEAKS": "1"}
    return fake(f"9 0 228 {first}") | more


def layers(info):
    """How many each device has, in order."""
    found = re.findall(r"layers? (\d+)(?:-(\d+))? on ([\w:]+)", info["placement"])
    return [(name, int(last or first) - int(first) + 1) for first, last, name in found]


def peak_of(log):
    return int(re.search(r"card 0 held (\d+)", log)[1])


def drivers_bytes(env):
    return 10**9 - inspect(tiny(), "--gpu-memory", 10**9, env=env)["memory_bytes"]


def test_a_model_that_fits_stays_on_the_first_card():
    info = inspect(DENSE, env=cards(8000, 16000))
    assert info["placement"] == "all on cuda (Fake Card)" and not info["host_bytes"]


def test_the_cpu_takes_the_layers_that_do_not_fit():
    counts = []
    for mib in [1200, 2000, 2800]:
        info = inspect(DENSE, env=cards(mib))
        (host, left), (card, count) = layers(info)
        assert (host, card, left + count, info["context"]) == ("cpu", "cuda", 36, 8192)
        counts.append(count)
    # A layer and its cache take 90 MB, and the card gives nine tenths of its memory.
    assert {counts[1] - counts[0], counts[2] - counts[1]} <= {8, 9}


def test_a_longer_context_costs_layers():
    usual, long = (inspect(DENSE, *it, env=cards(2500)) for it in [[], ["--max-model-len", 16000]])
    assert long["context"] == 16000 and layers(long)[1][1] < layers(usual)[1][1]


def test_no_model_is_left_with_a_cramped_context():
    contexts = [inspect(DENSE, env=cards(mib))["context"] for mib in range(2600, 3700, 200)]
    assert min(contexts) >= 4096


def test_further_cards_are_taken_until_there_is_room():
    info = inspect(DENSE, env=cards(2000, 8000, 8000))
    assert [name for name, _ in layers(info)] == ["cuda", "cuda:1"] and not info["host_bytes"]


def test_the_cpu_takes_only_what_no_card_has_room_for():
    (host, _), *others = layers(inspect(DENSE, env=cards(1200, 1, 1200)))
    assert host == "cpu" and sorted(name for name, _ in others) == ["cuda", "cuda:2"]


@pytest.mark.parametrize("names", ["cuda:0,cuda:1", "cuda:1,cuda:0"])
def test_named_cards_get_layers_by_their_free_memory(names):
    found = dict(layers(inspect(DENSE, "--device", names, env=cards(8000, 24000))))
    assert found == {"cuda:0": 6, "cuda:1": 30}  # the embedding and the head are as large as 4


def test_a_card_that_is_named_twice_counts_once():
    once, twice = (
        inspect(DENSE, "--device", names, "--gpu-memory", "2GiB", env=cards(8000))
        for names in ["cuda", "cuda:0,cuda:0"]
    )
    assert once["memory_bytes"] - twice["memory_bytes"] == 64 * MIB  # for the second's kernels
    assert [name for name, _ in layers(twice)] == ["cpu", "cuda:0", "cuda:0"]


def sparse_model(folder, experts, width):
    """Only its config. Without its experts it has 2 GB."""
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32}
    sizes |= {"head_dim": 128, "num_key_value_heads": 4, "max_position_embeddings": 40960}
    sizes |= {"num_local_experts": experts, "moe_intermediate_size": width, "mlp_only_layers": []}
    config = read_config(tiny(**MODELS["qwen3_moe"])) | sizes | {"dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_experts_stay_in_main_memory_and_the_card_caches_them(tmp_path):
    info = inspect(sparse_model(tmp_path, 64, 128), "--gpu-memory", "5GiB", env=cards(80000))
    assert layers(info) == [("cuda", 48)] and "of experts in main memory" in info["placement"]
    assert info["expert_cache_bytes"] > info["memory_bytes"] / 4 and info["context"] >= 8192
    assert info["host_bytes"] < info["weight_bytes"] and not info["mapped_expert_bytes"]


def test_experts_beyond_main_memory_stay_in_their_files(tmp_path):
    info = inspect(sparse_model(tmp_path, 1024, 16384), env=cards(8000))
    assert layers(info) == [("cuda", 48)] and "of experts in their files" in info["placement"]
    assert info["mapped_expert_bytes"] == 48 * 1024 * 3 * 16384 * 2048 * 2


def test_the_cpu_takes_layers_if_even_the_rest_does_not_fit(tmp_path):
    info = inspect(sparse_model(tmp_path, 16, 128), env=cards(1500))
    assert [name for name, _ in layers(info)] == ["cpu", "cuda"] and info["expert_cache_bytes"]


def test_each_card_caches_the_experts_of_its_layers(tmp_path):
    info = inspect(sparse_model(tmp_path, 1024, 16384), env=cards(8000, 16000))
    assert layers(info) == [("cuda", 16), ("cuda:1", 32)]
    assert info["placement"].count("caches experts") == 2


def test_inspect_shows_the_line_that_loading_prints():
    env = cards(2000)
    flags = [*STEPS, "--gpu-memory", tight_cap(speaker(), "cuda", *STEPS, env=env)]
    table = output(INGLE, "inspect", speaker(), *flags, env=env)
    line = re.search("Placement +(.* on cpu .*; .* on cuda .*)", table)[1]
    with serve(speaker(), *flags, env=env) as server:
        assert server.log().count(line) == 1
        reply = server.post(TEXT, prompt=list(range(100)), max_tokens=9, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 9
        (listed,) = server.ask("/api/ps").data["models"]
        assert 0 < listed["size_vram"] < listed["size"]


def test_a_card_that_shares_main_memory_is_split_only_if_it_is_capped():
    flags, env = [DENSE, "--device", "cuda"], fake("9 0 228 2000 2000")
    assert not inspect(*flags, env=env)["context"]
    assert inspect(*flags, "--gpu-memory", "1GB", env=env)["host_bytes"]


def test_a_server_of_several_models_splits_the_one_that_is_too_large(tmp_path):
    env = cards(1500) | {"HF_HUB_CACHE": str(tmp_path / "cache")}
    wide = edited(speaker(), tmp_path / "wide", max_position_embeddings=2**20)
    for name, model in [("small", speaker()), ("wide", wide)]:
        output(INGLE, "link", model, name, env=env)
    with serve(None, "--max-model-len", 2**20, "--max-num-seqs", 1, env=env) as server:
        for name in ["small", "wide", "small"]:
            server.post(TEXT, model=name, prompt=[1], max_tokens=1)
            assert [it["name"].split(":")[0] for it in server.ask("/api/ps").data["models"]] == [
                name
            ]
        until(lambda: re.search("placed wide: layer.* on cpu .* on cuda", server.log()))


NAMES = ["qwen3", "llama-tied-f16", "gemma4_text", "qwen3_next", "glm4_moe_lite", "gpt_oss"]


@pytest.mark.parametrize("name", slow_but_for(NAMES, NAMES[:1]))
@pytest.mark.parametrize("way", ["plain", "twice", "lora", "draft"])
def test_no_more_is_taken_than_the_cap(name, way, tmp_path):
    model, env = tiny(**MODELS[name]), cards(2000)
    flags = STEPS + (["--draft-model", tiny()] if way == "draft" else [])
    flags += ["--lora", plain_adapter(model, tmp_path / "lora", 64)] if way == "lora" else []
    cap = tight_cap(model, "cuda", *flags, env=env, share=0.25)
    instances = 64 * MIB * (way in ["twice", "draft"])
    if way == "twice":
        flags, cap = [*flags, "--device", "cuda,cuda"], cap + instances + 34 * MIB
    with serve(model, *flags, "--gpu-memory", cap, env=env) as server:
        server.post(TEXT, prompt=list(range(100)), max_tokens=4)
        server.process.terminate()
        server.process.wait()
        log = server.log()
    room = cap - drivers_bytes(env) - instances
    assert "Placement" in log and room - (40 if way == "twice" else 4) * MIB < peak_of(log) <= room


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_an_mtp_layer_does_not_push_its_model_off_the_card(device):
    model, env = draft_heads.mtp_model("glm4_moe_lite"), cards(2000)  # a quarter is that layer
    flags = [*STEPS, "--device", device]

    def placed(share):
        cap = tight_cap(model, "cuda", *STEPS, env=env, share=share)
        info = inspect(model, *flags, "--gpu-memory", cap, env=env)
        return info["drafter"], info["placement"] == "all on cuda (Fake Card)"

    assert [placed(it) for it in (-0.1, 0.1, 0.4)] == [("mtp", True), ("", True), ("mtp", False)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", draft_heads.KINDS)
def test_a_draft_head_stays_within_the_cap(kind):
    (model, draft), env = draft_heads.all_kinds()[kind](), cards(2000)
    flags = STEPS + (["--draft-model", draft] if draft else [])
    cap = tight_cap(model, "cuda", *flags, env=env, share=0.2 if draft else 0.4)
    assert inspect(model, *flags, "--gpu-memory", cap, env=env)["drafter"]
    with serve(model, *flags, "--gpu-memory", cap, env=env) as server:
        server.post(TEXT, prompt=list(range(100)), max_tokens=9)
        server.process.terminate()
        server.process.wait()
        log = server.log()
    assert "Placement" in log and peak_of(log) <= cap - drivers_bytes(env)


@pytest.mark.slow
@pytest.mark.parametrize("spare", [0, 200 * MIB])
def test_an_image_stays_within_the_cap(spare):
    """With no room for the encoder, it runs on the CPU."""
    model, env = seeing("qwen3_vl"), cards(2000) | {"FAKE_CUDA_KERNELS": "1"}
    cap = tight_cap(model, "cuda", *SMALL, env=env, share=-1) + spare
    with serve(model, *SMALL, "--gpu-memory", cap, env=env) as server:
        about_images(server, [(75, 160)])
        server.process.terminate()
        server.process.wait()
        log = server.log()
    assert ("layer_norm" in log) == (spare > 0)
    assert peak_of(log) <= cap - drivers_bytes(env) - 64 * MIB * (spare > 0)


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--gpu-memory", "100MB"], r"is 100 MB, but the driver of the Fake Card takes \d+ MB"),
        (["--gpu-memory", "400MB"], r"needs \d+ MB of cuda .* may use \d+ MB, .* --gpu-memory"),
        (["--memory-utilization", 0.01], r"needs [\d.]+ GB of main memory, with 1.\d GB on cuda"),
    ],
)
def test_too_little_memory_is_refused_before_any_loading(flags, message):
    model = "shape:qwen3-8b:bf16" if 0.01 in flags else DENSE
    done = attempt(INGLE, "bench", model, *flags, "--device", "cuda", env=cards(180000))
    assert done.returncode == 1 and re.search(message, done.stderr), done.stderr
    assert peak_of(done.stderr) == 0


def test_the_card_keeps_the_experts_for_which_main_memory_has_no_room(tmp_path):
    """The experts are as large as main memory, of which nine tenths may be taken."""
    memory = inspect(tiny(), "--device", "cpu")["memory_bytes"]
    model = sparse_model(tmp_path, 16, memory // (48 * 16 * 3 * 2048 * 2 * 32) * 32)
    mib = 6000 + memory // 4 // MIB
    info = inspect(model, env=cards(mib))
    (_, offloaded), (_, kept) = layers(info)
    assert offloaded + kept == 48 and kept < 12 and info["placement"].count("caches experts") == 1
    assert not info["mapped_expert_bytes"] and info["context"] >= 8192
    assert 0.8 * memory < info["host_bytes"] <= 0.9 * memory


def test_what_weights_gain_by_repacking_does_not_shorten_the_steps():
    """Those of gpt-oss gain more than a quarter of one of these cards."""
    flags, env = ["shape:gpt-oss-20b", "--max-model-len", 2048], cards(*[3200] * 8)
    usual, named = (
        inspect(*flags, *it, env=env) for it in [[], ["--max-num-batched-tokens", 2048]]
    )
    assert len(layers(usual)) > 2 and usual["scratch_bytes"] == named["scratch_bytes"]


def test_what_experts_gain_as_panels_counts_as_main_memory(tmp_path):
    """Panels pad the last matrix's 8 columns to 32. Codebooks gain too, by a few per cent."""
    flags = ["--max-num-batched-tokens", 16, "--threads", 1]
    info = inspect(sparse_model(tmp_path, 64, 8), *flags, env=cards(4000))
    assert info["expert_cache_bytes"] and info["host_bytes"] > 48 * 64 * (8 + 8 + 32) * 2048 * 2
