"""The oracles' results, kept in the test cache so that the next run need not work them out."""

import hashlib
import inspect
from importlib.metadata import version

import numpy as np

from support import cached

LIBRARIES = ["mlx", "mlx-lm", "torch", "transformers"]


def remembered(oracle, folder, ids):
    """oracle(folder, ids), for a checkpoint that is known by its files' contents."""
    files = [(file.name, hashlib.sha256(file.read_bytes()).digest()) for file in folder.iterdir()]
    recipe = [list(map(version, LIBRARIES)), inspect.getsource(oracle), ids, sorted(files)]

    def write(draft):
        draft.mkdir()
        np.save(draft / "result.npy", oracle(folder, ids))

    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
    return np.load(cached(f"result-{digest[:16]}", write) / "result.npy")
