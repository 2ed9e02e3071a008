"""What is measured, what each token of it costs, and the targets."""

from dataclasses import dataclass

import peer
import random_gguf

SMALL, LARGE = "qwen3-0.6b", "qwen3-4b"


@dataclass(frozen=True)
class Target:
    """Either a ratio to llama.cpp or a share of the read bandwidth meets it."""

    ratio: float = 0
    vnni_ratio: float = 0  # if it is another with AVX-512 VNNI
    bandwidth: float = 0
    of_dense: float = 0  # of the operations a second of the DENSE row

    def ratio_for(self, kernels: str) -> float:
        return self.vnni_ratio if self.vnni_ratio and kernels == "avx512-vnni" else self.ratio


@dataclass(frozen=True)
class Row:
    name: str
    work: str
    shape: str
    target: Target = Target()
    prompt: int = 0
    decode: int = 0
    depth: int = 0
    batch: int = 1
    weights: str = "4"  # bits, or a type of float
    cache: str = "auto"
    copied_cache: bool = False  # measured by depth.c
    job: peer.Job | None = None  # the same work for llama.cpp
    layers: int = 0  # a family's row runs this many, and takes its costs from ingle's profile

    @property
    def phase(self) -> str:
        return "prefill" if self.prompt else "decode"

    @property
    def size(self) -> str:
        return self.shape.removeprefix("qwen3-").upper()

    def positions(self) -> float:
        """That a token attends to, on average."""
        return self.depth + (self.prompt + self.decode + 1) / 2

    def bytes_read(self, weight_bytes: float, cache_bytes_per_token: float) -> float:
        """For each token of decode."""
        return weight_bytes / self.batch + self.positions() * cache_bytes_per_token

    def int8_operations(self) -> float:
        """For each token. Of a prompt's last layer, only the keys and values need be computed."""
        shape = random_gguf.SHAPES[self.shape]
        sizes = {name: a * b for name, (a, b) in shape.layer_matrices().items()}
        if self.prompt:
            return 2 * ((shape.layers - 1) * sum(sizes.values()) + 2 * sizes["attn_k"])
        return 2 * (shape.layers * sum(sizes.values()) + shape.hidden * shape.vocabulary)

    def float_operations(self) -> float:
        shape = random_gguf.SHAPES[self.shape]
        layers = shape.layers - bool(self.prompt)
        return 4 * layers * shape.heads * shape.head_size * self.positions()


def against_peer(shape: str, decode: int) -> list[Row]:
    size = shape.removeprefix("qwen3-")
    matmuls = Target(1.5, 2.0)
    long = peer.Job(shape, 4096, decode // 2, 1)
    rows = [
        Row(f"{size}-prefill", "prefill, 512 tokens", shape, matmuls, prompt=512,
            job=peer.Job(shape, 512, 1, 1)),
        Row(f"{size}-prefill-long", "prefill, 4,096 tokens", shape, matmuls, prompt=4096,
            job=long),
        Row(f"{size}-decode", "decode", shape, Target(1.15, bandwidth=0.88), decode=decode,
            job=peer.Job(shape, 1, decode, 1)),
        Row(f"{size}-decode-long", "decode at depth 4,096", shape, Target(1.4, bandwidth=0.85),
            decode=long.decode, depth=4096, job=long),
        Row(f"{size}-batch", "decode, 16 sequences at depth 256", shape, matmuls,
            decode=decode // 4, depth=256, batch=16, job=peer.Job(shape, 256, decode // 4, 16)),
    ]  # fmt: skip
    return [row for row in rows if shape == SMALL or row.job != long]


def width(weights: str) -> Row:
    work = f"decode, {weights}{'-bit' if weights.isdigit() else ''} weights"
    return Row(f"width-{weights}", work, SMALL, Target(bandwidth=0.75), decode=64, weights=weights)


def deep(depth: int, cache: str) -> Row:
    work = f"decode at depth {depth:,}, {'16-bit' if cache == 'auto' else cache} cache"
    name = f"depth-{depth}-{cache}"
    return Row(name, work, SMALL, decode=16, depth=depth, cache=cache, copied_cache=True)


def family(shape: str, layers: int) -> Row:
    """One run gives both phases."""
    target = Target(bandwidth=0.7, of_dense=0.6)
    return Row(f"family-{shape}", "", shape, target, prompt=512, decode=32, layers=layers)


DENSE = Row("family-dense", "", LARGE, prompt=512, decode=32, layers=36)
# The larger ones are cut to about 6 GB.
FAMILIES = {
    "qwen3-30b-a3b": 16,
    "glm-4.7-flash": 16,
    "gpt-oss-20b": 12,
    "qwen3.5-4b": 32,
    "gemma3-4b": 34,
}

ROWS = [
    *against_peer(SMALL, 128),
    *against_peer(LARGE, 32),
    *(width(weights) for weights in ("2", "3", "5", "6", "8", "f16", "bf16")),
    *(deep(depth, cache) for cache in ("auto", "int8") for depth in (4096, 32768)),
    DENSE,
    *(family(shape, layers) for shape, layers in FAMILIES.items()),
]
