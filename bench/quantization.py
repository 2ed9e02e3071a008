"""Sets size against KL divergence for ingle's quantizer, mlx-lm's and llama.cpp's.

Run it with the Python of the tests' venv. It keeps what it has measured, and goes on from there.
"""

import argparse
import json
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import chart
import peer
import report
from peer import BenchError, say

OURS, SELF, MLX, GGUF = "ingle", "ingle, own text", "mlx-lm", "llama.cpp"
FLOAT_MODES = {"mxfp4": 32, "nvfp4": 16}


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


def recipes(setup: Setup) -> dict[tuple[str, str], Callable[[Path], int]]:
    found: dict[tuple[str, str], Callable[[Path], int]] = {}
    text: list[str | Path] = ["--calibration", setup.calibration]
    for bits in (4, 3, 5):
        found[MLX, f"{bits} bits"] = partial(by_mlx, setup, bits, 64, "affine")
        found[OURS, f"{bits} bits"] = partial(by_ingle, setup, [*text, "--bits", str(bits)])
    found[SELF, "4 bits"] = partial(by_ingle, setup, ["--calibration", "self"])
    for target in ("4.5", "3.5"):
        found[OURS, f"target {target}"] = partial(by_ingle, setup, [*text, "--target-bits", target])
    for mode, group in FLOAT_MODES.items():
        found[MLX, mode] = partial(by_mlx, setup, 4, group, mode)
        found[OURS, mode] = partial(by_ingle, setup, [*text, "--format", mode])
    return found | {(GGUF, it): partial(by_llama_cpp, setup, it) for it in ("Q4_0", "Q4_K_M")}


def measure(setup: Setup, make: Callable[[Path], int], tokens: int) -> dict[str, Any]:
    folder = setup.work / "quantized"
    shutil.rmtree(folder, ignore_errors=True)
    size = make(folder)
    flags = f"--context 512 --max-tokens {tokens} --json".split()
    command: list[str | Path] = [
        setup.ingle,
        "eval",
        folder,
        "--text",
        setup.held_out,
        "--reference",
        setup.model,
    ]
    parameters = json.loads(peer.run(setup.ingle, "inspect", setup.model, "--json"))["parameters"]
    return dict(json.loads(peer.run(*command, *flags)), bits=8 * size / parameters)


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
    add("--tokens", type=int, default=8176, help="that are predicted (default: 16 windows)")
    add("--only", default="", help="a regular expression for the rows to measure")
    add("--build", type=Path, default=Path("build"), help="ingle's, which also takes the results")
    given = parser.parse_args()
    ingle, work = given.build.resolve() / "ingle", given.build / "bench/quantization"
    work.mkdir(parents=True, exist_ok=True)
    setup = Setup(ingle, Path(peer.run(ingle, "pull", given.model).strip()), work, cache)
    split_text(setup, given.text.read_text(encoding="utf-8-sig"))
    saved = work / "results.json"
    rows = json.loads(saved.read_text()) if saved.exists() else {}
    for (maker, recipe), make in recipes(setup).items():
        if (name := f"{maker}: {recipe}") not in rows and re.search(given.only, name):
            rows[name] = measure(setup, make, given.tokens) | {"maker": maker, "recipe": recipe}
            saved.write_text(json.dumps(rows))
            say(f"{name}: KL {rows[name]['kl']:.4f}")
    ordered = sorted(rows.values(), key=lambda row: (round(row["bits"], 1), -row["kl"]))
    print(report.table([cells(row) for row in ordered]))
    dots = [chart.Dot(row["maker"], row["recipe"], row["bits"], row["kl"]) for row in ordered]
    (work / "chart.svg").write_text(chart.scatter(given.model, dots, [OURS, SELF, MLX, GGUF]))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"bench: {error}")
