"""Runs a checkpoint's processor and encoder. drivers/vision_driver.c lists the settings."""

import re

import numpy as np

from support import converse
from vision_checkpoints import picture
from vision_oracle import SHOWN

ENCODER = re.compile(r"visual|vision|connector|multi_modal")  # in its tensors' names


def lay_out(model, sizes):
    requests = [{"model": str(model), "width": w, "height": h} for w, h in sizes]
    return converse("vision_driver", requests)


def see(model, sizes, scratch, **settings):
    """The driver's replies, each with the floats that it wrote as "values"."""
    requests = []
    for index, (width, height) in enumerate(sizes):
        pixels, out = scratch / f"{index}.rgb", scratch / f"{index}.floats"
        picture(width, height).tofile(pixels)
        files = {"model": str(model), "pixels": str(pixels), "out": str(out)}
        requests.append({"width": width, "height": height} | files | settings)
    return [
        reply if "error" in reply else reply | {"values": np.fromfile(request["out"], np.float32)}
        for request, reply in zip(requests, converse("vision_driver", requests), strict=True)
    ]


def features(model, scratch, device="reference", **settings):
    replies = see(model, SHOWN, scratch, device=device, **settings)
    assert not [it["error"] for it in replies if "error" in it]
    return np.concatenate([it["values"].reshape(it["rows"], -1) for it in replies])


def error(got, expected):
    assert got.shape == expected.shape
    return np.abs(got - expected).max() / np.sqrt(np.mean(expected**2))
