"""Prints what rounding matmuls' inputs to E4M3 costs, as Hopper's kernels do it, by emulating that
in transformers. The figure is the mean KL divergence from the same model without the rounding."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SPAN = 512
TOPS = torch.tensor([448.0, 416, 384, 352, 320, 288, 256, 240])


def narrowed(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.float8_e4m3fn).float()


def rounded(rows: torch.Tensor) -> torch.Tensor:
    width = rows.shape[-1]
    spans = torch.nn.functional.pad(rows, (0, -width % SPAN)).reshape(-1, SPAN)
    peaks = spans.abs().reshape(len(spans), -1, 32, 4).amax((1, 3))  # of each lane of a warp
    peak = peaks.amax(-1, keepdim=True).clamp_min(2**-30)
    shares = (peaks / peak)[..., None]
    errors = (narrowed(shares * TOPS) / TOPS - shares).square().sum(1)
    scales = peak / TOPS[errors.argmin(-1, keepdim=True)]
    return (narrowed(spans / scales) * scales).reshape(*rows.shape[:-1], -1)[..., :width]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a name on the Hub, or a folder")
    add("--text", type=Path, help="default: Python's help on objects")
    add("--tokens", type=int, default=192, help="default: %(default)s")
    add("--least-columns", type=int, default=1024, help="of a matmul (default: %(default)s)")
    given = parser.parse_args()
    text = given.text.read_text() if given.text else " ".join(topics["objects"].split())
    ids = AutoTokenizer.from_pretrained(given.model)(text).input_ids[: given.tokens]
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)

    def predict() -> torch.Tensor:
        with torch.no_grad():
            return torch.log_softmax(model(torch.tensor([ids])).logits[0], -1)

    exact = predict()
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear) and module.in_features >= given.least_columns:
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    print(f"{(exact.exp() * (exact - predict())).sum(-1).mean():.5f}")


if __name__ == "__main__":
    main()
