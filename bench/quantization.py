"""Sets size against KL divergence for ingle's quantizer, mlx-lm's and llama.cpp's.

Run it with the Python of the tests' venv. It keeps what it has measured on a model and a text, and
goes on from there.
"""

import argparse
import hashlib
import json
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import chart
import peer
import report
import rotations
from peer import BenchError, say

OURS, SELF, MLX, GGUF = "ingle", "ingle, own text", "mlx-lm", "llama.cpp"
FLOAT_MODES = {"mxfp4": 32, "nvfp4": 16}
Recipes = dict[tuple[str, str], Callable[[Path], int]]


@dataclass(frozen=True)
class Setup:
    ingle: Path
    model: Path
    work: Path
    llama: Path  # the cache of peer.py

    @property
    def calibration(self) -> Path:
        return self.work / "calibration.txt"

    @property
    def held_out(self) -> Path:
        return self.work / "held-out.txt"


def split_text(setup: Setup, text: str) -> None:
    """Keeps the paragraphs of prose, unwrapped: the first half, and the second."""
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text)]
    prose = [part for part in paragraphs if len(part) >= 200 and "│" not in part]
    half = len(prose) // 2
    setup.calibration.write_text("\n\n".join(prose[:half]), encoding="utf-8")
    setup.held_out.write_text("\n\n".join(prose[half:]), encoding="utf-8")


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


# Each of these writes a checkpoint into `folder`, and returns the bytes of its true weights.


def by_ingle(setup: Setup, flags: list[str | Path], folder: Path) -> int:
    peer.run(setup.ingle, "quantize", setup.model, "-o", folder, *flags)
    return stored_bytes(folder)


def by_rotating(setup: Setup, kind: str, flags: list[str | Path], folder: Path) -> int:
    floats = setup.work / kind
    rotations.write(setup.model, floats, kind)
    if evaluate(setup, floats, 128)["kl"] > 0.01:  # bf16 alone costs a little
        raise BenchError(f"{floats} no longer computes what the model does")
    return by_ingle(replace(setup, model=floats), flags, folder)


def by_mlx(setup: Setup, bits: int, group: int, mode: str, folder: Path) -> int:
    from mlx_lm import convert

    convert(str(setup.model), str(folder), quantize=True, q_bits=bits, q_group_size=group,
            q_mode=mode)  # fmt: skip
    return stored_bytes(folder)


def by_llama_cpp(setup: Setup, kind: str, folder: Path) -> int:
    """The checkpoint holds the file's values as floats, so that one program measures all."""
    import gguf
    import torch
    from safetensors.torch import load_file, save_file

    build, floats, file = setup.llama / "llama.cpp-build", setup.work / "f.gguf", setup.work / "q"
    if not floats.exists():
        peer.find_or_build(None, setup.llama)
        peer.run("cmake", "--build", build, "--target", "llama-quantize")
        converter = setup.llama / "llama.cpp/convert_hf_to_gguf.py"
        peer.run(sys.executable, converter, setup.model, "--outtype", "bf16", "--outfile", floats)
    peer.run(build / "bin/llama-quantize", floats, file, kind)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    config = json.loads((setup.model / "config.json").read_text())
    if config["model_type"] != "llama":
        raise BenchError("only a Llama's tensors can be read back from GGUF")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = load_file(setup.model / "model.safetensors")
    for name, old in tensors.items():
        tensor = stored[str(names.get_name(name, [".weight"]))]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if count := heads.get(name.split(".")[-2]):  # GGUF has rotary pairs side by side
            values = values.reshape(count, -1, 2, old.shape[1]).swapaxes(1, 2)
        tensors[name] = values.reshape(old.shape).contiguous()
    shutil.copytree(setup.model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    return sum(int(tensor.n_bytes) for tensor in stored.values())


def format_recipes(setup: Setup) -> Recipes:
    found: Recipes = {}
    few: list[str | Path] = ["--calibration-tokens", "8192"]
    whole: list[str | Path] = ["--calibration", setup.calibration]
    text = whole + few
    for bits in (4, 3, 5):
        found[MLX, f"{bits} bits"] = partial(by_mlx, setup, bits, 64, "affine")
        found[OURS, f"{bits} bits"] = partial(by_ingle, setup, [*text, "--bits", str(bits)])
    found[OURS, "4 bits, 32,768 tokens"] = partial(by_ingle, setup, whole)
    found[SELF, "4 bits"] = partial(by_ingle, setup, ["--calibration", "self", *few])
    for target in ("4.5", "3.5"):
        found[OURS, f"target {target}"] = partial(by_ingle, setup, [*text, "--target-bits", target])
    found[OURS, "target 4.5, 32,768 tokens"] = partial(
        by_ingle, setup, [*whole, "--target-bits", "4.5"]
    )
    for mode, group in FLOAT_MODES.items():
        found[MLX, mode] = partial(by_mlx, setup, 4, group, mode)
        found[OURS, mode] = partial(by_ingle, setup, [*text, "--format", mode])
    return found | {(GGUF, it): partial(by_llama_cpp, setup, it) for it in ("Q4_0", "Q4_K_M")}


def rotation_recipes(setup: Setup) -> Recipes:
    text: list[str | Path] = ["--calibration", setup.calibration, "--calibration-tokens", "2048"]
    found: Recipes = {}
    for method, flags in (("calibrated", text), ("plain", [])):
        for kind in rotations.KINDS:
            found[method, kind] = partial(by_rotating, setup, kind, flags)
    found["calibrated", "--rotate"] = partial(by_rotating, setup, "untied", [*text, "--rotate"])
    return found


def evaluate(setup: Setup, folder: Path, tokens: int) -> dict[str, Any]:
    texts: list[str | Path] = ["--text", setup.held_out, "--reference", setup.model]
    flags = f"--context 512 --max-tokens {tokens} --json".split()
    return dict(json.loads(peer.run(setup.ingle, "eval", folder, *texts, *flags)))


def measure(setup: Setup, make: Callable[[Path], int], tokens: int) -> dict[str, Any]:
    folder = setup.work / "quantized"
    shutil.rmtree(folder, ignore_errors=True)
    parameters = json.loads(peer.run(setup.ingle, "inspect", setup.model, "--json"))["parameters"]
    bits = 8 * make(folder) / parameters
    return evaluate(setup, folder, tokens) | {"bits": bits}


def cells(row: dict[str, Any]) -> dict[str, str]:
    return {
        "made by": row["maker"],
        "format": row["recipe"],
        "bits a weight": f"{row['bits']:.2f}",
        "KL": f"{row['kl']:.3f}",
        "99th percentile": f"{row['kl_p99']:.2f}",
        "same top token": f"{row['top1']:.1%}",
        "perplexity": f"{row['perplexity']:.1f}",
    }


def main() -> None:
    cache = Path.home() / ".cache/ingle-bench"
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="prose: its first half calibrates, and its second measures")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float checkpoint")
    add("--tokens", type=int, default=8176, help="that are predicted (default: 16 chunks)")
    add("--only", default="", help="a regular expression for the rows to measure")
    add("--rotations", action="store_true", help="try Hadamard rotations instead, at 4 bits")
    add("--build", type=Path, default=Path("build"), help="ingle's, which also takes the results")
    given = parser.parse_args()
    text = given.text.read_text(encoding="utf-8-sig")
    key = hashlib.sha256(repr((given.model, given.tokens, given.rotations, text)).encode())
    ingle = given.build.resolve() / "ingle"
    work = given.build / f"bench/quantization-{key.hexdigest()[:8]}"
    work.mkdir(parents=True, exist_ok=True)
    setup = Setup(ingle, Path(peer.run(ingle, "pull", given.model).strip()), work, cache)
    split_text(setup, text)
    saved = work / "results.json"
    rows = json.loads(saved.read_text()) if saved.exists() else {}
    recipes = rotation_recipes(setup) if given.rotations else format_recipes(setup)
    for (maker, recipe), make in recipes.items():
        if (name := f"{maker}: {recipe}") not in rows and re.search(given.only, name):
            rows[name] = measure(setup, make, given.tokens) | {"maker": maker, "recipe": recipe}
            saved.write_text(json.dumps(rows))
            say(f"{name}: KL {rows[name]['kl']:.4f}")
    if not rows:
        raise BenchError("--only matches none of: " + "; ".join(map(": ".join, recipes)))
    ordered = sorted(rows.values(), key=lambda row: (round(row["bits"], 1), -row["kl"]))
    print(report.table([cells(row) for row in ordered]))
    if not given.rotations:
        dots = [chart.Dot(row["maker"], row["recipe"], row["bits"], row["kl"]) for row in ordered]
        (work / "chart.svg").write_text(chart.scatter(given.model, dots, [OURS, SELF, MLX, GGUF]))
        say(f"The chart is {work / 'chart.svg'}")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
