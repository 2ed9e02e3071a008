"""Adapters that were written by hand, through the commands and from the hub."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from adapters import plain_adapter, tensors_of
from checkpoints import edited, tiny
from families import MODELS, with_every_expert
from forward import IDS, log_softmax, logits, worst_error
from serving import serve
from support import INGLE, attempt, output
from test_cuda_host import bench, device_of, fake, verdicts, with_kernels
from test_hub import home, hub

__all__ = ["home", "hub", "verdicts"]  # fixtures

TOLERANCE = 2e-4


def base():
    """It has a router, a module for each expert, a shared one and latent attention."""
    return tiny(**with_every_expert(MODELS["glm4_moe_lite"]))


def summed(adapter, folder, scale=1):
    """The base with the adapter's products added."""
    weights, factors = load_file(base() / "model.safetensors"), tensors_of(adapter)
    for name in factors:
        module, kind = name.removeprefix("base_model.model.").split(".lora_")
        if "A" in kind:
            product = scale * factors[name.replace("_A", "_B")] @ factors[name]
            weights[f"{module}.weight"] += product.T if "embedding" in kind else product
    save_file(weights, edited(base(), folder) / "model.safetensors")
    return folder


def as_mlx(adapter, folder, scale):
    """With as little of a config as mlx-lm needs."""
    tensors, stacks = {}, {}
    for name, values in tensors_of(adapter).items():
        module, kind = name.removeprefix("base_model.model.").split(".lora_")
        ending = "lora_a" if "A" in kind else "lora_b"
        block, _, expert = module.partition(".experts.")
        if expert:
            number, part = expert.split(".")
            stacks.setdefault(f"{block}.switch_mlp.{part}.{ending}", {})[int(number)] = values
        else:
            tensors[f"{module}.{ending}"] = values.T.copy()
    tensors |= {name: np.stack([it[at] for at in sorted(it)]) for name, it in stacks.items()}
    folder.mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    config = {"num_layers": -1, "lora_parameters": {"rank": 3, "scale": scale, "dropout": 0}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def run(*flags):
    return [INGLE, "run", "Hi", "--temperature", 0, "--max-tokens", 8, "--device", "cpu", *flags]


def test_adapters_of_experts_share_a_server(home):
    first = plain_adapter(base(), home / "lr=0.1", 5, experts=True)
    plain = plain_adapter(base(), home / "plain", 3, seed=1, experts=True)
    second = as_mlx(plain, home / "mlx", 2.0)
    ids = IDS[:24]
    truths = {"a": summed(first, home / "a"), "o/b": summed(plain, home / "b", 2), "none": base()}

    def scores(name):
        reply = server.post(
            "/v1/completions", model=name, prompt=ids, echo=True, logprobs=0, max_tokens=0
        )
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:]

    flags = ["--lora", f"a={first}", "--lora", f"o/b={second}", "--device", "reference"]
    with serve(base(), *flags) as server, ThreadPoolExecutor(3) as pool:
        for got, folder in zip(pool.map(scores, truths), truths.values(), strict=True):
            truth = log_softmax(logits(folder, ids))[np.arange(len(ids) - 1), ids[1:]]
            assert np.abs(got - truth).max() < TOLERANCE
        assert server.ask("/v1/models/o/b").data["id"] == "o/b"
        assert server.post("/tokenize", model="a", prompt="Hi")["count"] == 2
        assert server.samples()


def test_merging_a_module_for_each_expert(home):
    adapter = plain_adapter(base(), home / "adapter", 3, experts=True)
    output(INGLE, "quantize", base(), "--lora", adapter, "-o", "merged", "--format", "none")
    truth = logits(summed(adapter, home / "sum"), IDS[:24])
    assert worst_error(logits(home / "merged", IDS[:24]), truth) < TOLERANCE


def test_eval_applies_an_adapter_of_experts(home):
    adapter = plain_adapter(base(), home / "adapter", 3, experts=True)
    (home / "text").write_text("The quick brown fox jumps over the lazy dog.")
    measure = ["--text", "text", "--reference", summed(adapter, home / "sum"), "--json"]
    assert json.loads(output(INGLE, "eval", base(), *measure, "--lora", adapter))["kl"] < 1e-4


@with_kernels
@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")
def test_a_gpu_leaves_adapters_of_experts_to_the_cpu(home):
    adapter = plain_adapter(base(), home / "adapter", 3, experts=True)
    done = bench(fake(), "--lora", adapter, "--device", "cuda", model=base())
    assert done.returncode == 1 and "lacks EXPERTS with adapters" in done.stderr
    assert device_of(bench(fake(), "--lora", adapter, model=base())).startswith("cpu")


def test_an_equals_sign_in_a_path_starts_no_name(home):
    plain_adapter(base(), home / "lr=0.1", 2)
    with serve(base(), "--lora", "~/lr=0.1", "--device", "cpu") as server:
        assert len(server.ask("/v1/models").data["data"]) == 1
    done = attempt(INGLE, "serve", base(), "--port", 0, "--lora", "./lr=0.2")
    assert done.returncode == 1 and "the adapter ./lr=0.2" in done.stderr


def test_an_adapter_and_its_base_from_the_hub(home, hub):
    adapter = plain_adapter(base(), home / "adapter", 2)
    for name, folder in {"maker/adapter": adapter, "maker/base": base()}.items():
        hub.publish(name, {file.name: file.read_bytes() for file in folder.iterdir()})
    answer = output(*run("-m", base(), "--lora", adapter))
    shutil.rmtree(adapter)
    from_hub = run("-m", "maker/base", "--lora", "maker/adapter")
    assert output(*from_hub) == answer != output(*run("-m", base()))
    assert output(*from_hub, env={"HF_HUB_OFFLINE": "1"}) == answer
    done = attempt(*run("-m", "maker/adapter"))
    assert done.returncode == 1 and "--lora" in done.stderr


def test_another_model_is_refused_before_its_weights_are_fetched(home, hub):
    adapter, other = plain_adapter(base(), home / "adapter", 2), tiny(**MODELS["llama"])
    hub.publish("maker/other", {file.name: file.read_bytes() for file in other.iterdir()})
    done = attempt(*run("-m", "maker/other", "--lora", adapter))
    assert done.returncode == 1 and "use the model that it was trained on" in done.stderr
    assert "model.safetensors" not in [it.name for it in hub.requests if it.kind == "bytes"]


@pytest.mark.slow
def test_a_quantized_base_calibrates_on_what_it_writes_with_the_adapter(home):
    floats = tiny(**MODELS["llama"])
    adapter = plain_adapter(floats, home / "adapter", 2)
    output(INGLE, "quantize", floats, "-o", "four", "-t", 1)
    flags = ["--calibration", "self", "--calibration-tokens", 64, "--bits", 8, "-t", 1]
    output(INGLE, "quantize", "four", "--lora", adapter, "-o", "merged", *flags)
    truth = logits(home / "four", IDS[:16], lora=adapter)
    errors = [np.abs(logits(home / it, IDS[:16]) - truth).max() for it in ["merged", "four"]]
    assert errors[0] < errors[1] / 4
