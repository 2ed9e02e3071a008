"""What the tests of every GPU share: whole models that see, and the disk cache."""

import io

import numpy as np

from seeing import data_url
from serving import CHAT, TEXT, serve
from vision_checkpoints import picture

# The reply is forced, so no near tie can part two devices. Log-probabilities are the model's own.
FORCED = {"max_tokens": 4, "temperature": 0, "logit_bias": {"65": 100}}
SMALL = ["--max-model-len", 512, "--max-num-seqs", 2, "--no-speculation"]


def image(width, height):
    from PIL import Image

    Image.fromarray(picture(width, height)).save(file := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}


def about_images(server, sizes):
    """For each token of the reply, its log-probability and the highest five."""
    parts = [it for size in sizes for it in (image(*size), {"type": "text", "text": "See?"})]
    messages = [{"role": "user", "content": parts}]
    reply = server.post(CHAT, messages=messages, logprobs=True, top_logprobs=5, **FORCED)
    tokens = reply["choices"][0]["logprobs"]["content"]
    return np.array([[it["logprob"] for it in [token, *token["top_logprobs"]]] for token in tokens])


def seen_error(model, device, sizes=((75, 160), (203, 131)), flags=()):
    """The worst log-probability, with a prompt that is cut into chunks."""
    found = []
    for name in [device, "reference"]:
        with serve(model, "--device", name, *SMALL, "--max-num-batched-tokens", 48, *flags) as it:
            found.append(about_images(it, sizes))
    assert found[0].shape == found[1].shape == (FORCED["max_tokens"], 6)
    return np.abs(found[0] - found[1]).max()


def restored_error(model, device, folder, *flags):
    """Between a prompt that is computed, and then read from disk into a pool of another size."""
    found, flags = [], ["--device", device, "--disk-cache", folder, *SMALL, *flags]
    for size in ["8MB", "12MB"]:
        with serve(model, *flags, "--kv-cache-size", size) as server:
            reply = server.post(TEXT, prompt=list(range(1, 150)), logprobs=0, **FORCED)
            found.append(np.array(reply["choices"][0]["logprobs"]["token_logprobs"]))
            restored = server.at_rest()["ingle_disk_cached_tokens_total"]
    assert restored > 0
    return np.abs(found[0] - found[1]).max()
