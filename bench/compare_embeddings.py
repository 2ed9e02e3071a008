"""Times ingle, sentence-transformers, ONNX Runtime and llama.cpp in turn, embedding on the CPU.

Each goes from texts to vectors, with its model already loaded. Run it with the tests' Python, after
`pip install onnxruntime`.
"""

import argparse
import json
import os
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download

import compare
import peer
from peer import say

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ROOT = Path(__file__).resolve().parent.parent
BATCHES = [8, 32]
Run = Callable[[list[str]], tuple[float, Any]]  # gives the seconds, and the vectors


def make_passages(count: int) -> list[str]:
    """Runs of 20 to 100 of the manual's words."""
    text = " ".join(page.read_text() for page in sorted(ROOT.glob("docs/**/*.md")))
    words, dice = re.findall(r"(?<!\S)[A-Za-z']+[.,]?(?!\S)", text), random.Random(0)
    starts = [dice.randrange(len(words) - 100) for _ in range(count)]
    return [" ".join(words[at : at + dice.randint(20, 100)]) for at in starts]


def timed(embed: Callable[[list[str]], Any]) -> Run:
    def run(texts: list[str]) -> tuple[float, Any]:
        start = time.perf_counter()
        vectors = embed(texts)
        return time.perf_counter() - start, vectors

    return run


def open_ingle(folder: Path, ours: compare.Ingle) -> dict[str, Run]:
    os.environ["INGLE_LIBRARY_FOLDER"] = str(ours.build)
    sys.path.insert(0, str(ROOT / "python"))
    import ingle

    llm = ingle.LLM(folder, device="cpu", threads=ours.threads)
    return {"ingle": timed(lambda texts: llm.embed(texts, progress=False))}


def open_torch(folder: Path, threads: int) -> dict[str, Run]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(str(folder), device="cpu")

    def in_batches(size: int) -> Run:
        return timed(lambda texts: model.encode(texts, batch_size=size))

    return {f"sentence-transformers, batches of {size}": in_batches(size) for size in BATCHES}


def open_onnx(folder: Path, threads: int) -> dict[str, Run]:
    """Sorted by their tokens, so that there is next to no padding."""
    import onnxruntime
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def embed(texts: list[str], size: int) -> Any:
        rows = [row.ids for row in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(row) for row in rows]), np.zeros((len(rows), 384))
        for at in range(0, len(rows), size):
            chosen = order[at : at + size]
            width = len(rows[chosen[-1]])
            ids = np.array([rows[i] + [0] * (width - len(rows[i])) for i in chosen])
            mask = (ids != 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[chosen] = (mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])[
                :, 0
            ]
        return vectors

    def in_batches(size: int) -> Run:
        return timed(lambda texts: embed(texts, size))

    return {f"ONNX Runtime, batches of {size}": in_batches(size) for size in [1, *BATCHES]}


def open_llama(folder: Path, arguments: argparse.Namespace, threads: int) -> dict[str, Run]:
    """The time of a run with one text is taken off, as that of loading."""
    program = peer.find_or_build(arguments.peer, arguments.cache, "llama-embedding")
    source = arguments.cache / "llama.cpp"
    if not source.exists():
        arguments.cache.mkdir(parents=True, exist_ok=True)
        peer.fetch(source)

    def embed(texts: list[str], model: Path, flash: str) -> Any:
        with tempfile.NamedTemporaryFile("w") as file:
            file.write("\n".join(texts))
            file.flush()
            flags = f"-t {threads} -b 512 -ub 512 -fa {flash} --device none --no-warmup".split()
            flags += ["--embd-output-format", "array"]
            text = peer.run(program, "-m", model, "-f", file.name, *flags)
        # It may exit before its log has printed the last rows.
        return [json.loads(row) for row in re.findall(r"\[[^][]+\]", text)]

    def with_setting(kind: str, flash: str) -> Run:
        model = arguments.cache / f"{MODEL.partition('/')[2]}-{kind}.gguf"
        if not model.exists():
            converter = source / "convert_hf_to_gguf.py"
            peer.run(sys.executable, converter, folder, "--outfile", model, "--outtype", kind)
        whole = timed(lambda texts: embed(texts, model, flash))

        def run(texts: list[str]) -> tuple[float, Any]:
            seconds, vectors = whole(texts)
            return seconds - whole(["a"])[0], vectors

        return run

    settings = [(kind, flash) for kind in ("f32", "f16") for flash in peer.FLASH]
    return {
        f"llama.cpp, {k}, flash attention {flash}": with_setting(k, flash) for k, flash in settings
    }


def fastest(runs: dict[str, Run], sample: list[str]) -> dict[str, Run]:
    next(iter(runs.values()))(sample[:8])  # warms it up
    name = min(runs, key=lambda name: runs[name](sample)[0])
    return {name: runs[name]}


def least_cosine(first: Any, second: Any) -> float:
    first, second = np.array(first), np.array(second)[: len(first)]
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return float(((first * second).sum(axis=1) / lengths).min())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=1000)
    arguments = compare.parse_arguments(parser)
    ours, texts = compare.open_ingle(arguments), make_passages(arguments.passages)
    patterns = ["*.json", "model.safetensors"]
    folder = Path(snapshot_download(MODEL, allow_patterns=patterns, ignore_patterns="openvino/*"))
    runs: dict[str, Run] = {}
    for settings in (
        open_torch(folder, ours.threads),
        open_onnx(folder, ours.threads),
        open_llama(folder, arguments, ours.threads),
        open_ingle(folder, ours),
    ):
        runs |= fastest(settings, texts[: len(texts) // 8 + 1])
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    vectors = {}
    for _ in range(arguments.rounds):
        for name, run in runs.items():
            took, vectors[name] = run(texts)
            seconds[name].append(took)
            say(f"{took:.2f} s for {name}")
    own, oracle = median(seconds["ingle"]), next(iter(vectors.values()))
    print(
        "| engine | passages a second | ingle's speed over its | least cosine |\n|---|---|---|---|"
    )
    for name, each in seconds.items():
        rate, cosine = len(texts) / median(each), least_cosine(vectors[name], oracle)
        print(f"| {name} | {rate:.0f} | {median(each) / own:.2f} | {cosine:.6f} |")


if __name__ == "__main__":
    compare.run_main(main)
