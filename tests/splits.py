"""What the tests of split models share."""

import json

from slices import layer_cuts
from support import INGLE, output

STEPS = ["--max-model-len", 208, "--max-num-batched-tokens", 37, "--max-num-seqs", 2]


def inspect(model, *flags, env=None):
    return json.loads(output(INGLE, "inspect", model, "--json", *flags, env=env))


def tight_cap(model, device, *flags, env=None, share=0.5):
    """A cap on a GPU that has room for all but `share` of the weights."""
    ample = 10**9 + 2**29
    info = inspect(model, "--device", device, "--gpu-memory", ample, *flags, env=env)
    assert info["placement"].startswith("all on"), info
    drivers = ample - info["memory_bytes"]
    return drivers + info["needed_bytes"] - int(share * info["weight_bytes"])


def dealt(model, *devices):
    """The driver's settings that share the layers out evenly. The first device may get only the
    embedding, and the last only the head."""
    cuts = layer_cuts(model)
    chosen = [cuts[len(cuts) * i // len(devices)] for i in range(1, len(devices))]
    return {"split": ",".join(devices), "cut": ",".join(map(str, chosen))}
