"""Trains an MTP layer on a model's own text, and compares ingle's acceptance with transformers'.

    python3 bench/train_mtp.py OUTPUT [--model FOLDER] [--steps N] [--depth N] [--device NAME]

The model is a float checkpoint of Qwen3-Next, Qwen3.5 or GLM; by default, a tiny Qwen3.5 that first
learns the bytes of the manual. It continues pieces of the manual greedily. The layer learns from
most of those texts, and drafts for the others: in ingle, through build/tests/draft_head_driver, and
in transformers' MtpModel. OUTPUT becomes a copy of the model, with the layer.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import MtpModel

Model = Any  # what transformers' Auto classes give

ROOT = Path(__file__).resolve().parent.parent
PROMPT_TOKENS, ANSWER_TOKENS, BATCH = 8, 40, 16
QWEN_NAMES = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
TINY = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 192, "head_dim": 32}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


def pieces(text: torch.Tensor, count: int, length: int) -> torch.Tensor:
    return text[torch.randint(len(text) - length, (count, 1)) + torch.arange(length)]


def descend(module: torch.nn.Module, steps: int, loss: Callable[[], torch.Tensor]) -> None:
    optimizer = torch.optim.AdamW(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()


def tiny_model(text: torch.Tensor, steps: int) -> Model:
    config = AutoConfig.for_model("qwen3_5_text", layer_types=["full_attention"] * 2, **TINY)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def loss() -> torch.Tensor:
        ids = pieces(text, BATCH, PROMPT_TOKENS + ANSWER_TOKENS)
        result: torch.Tensor = model(ids, labels=ids, use_cache=False).loss
        return result

    descend(model, steps, loss)
    return model


def new_layer(model: Model) -> MtpModel:
    """transformers takes the kind of norm from the last layer, which must have attention."""
    text, body = model.config.get_text_config(), model.get_decoder()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    text.mtp_mlp_layer_types, text.first_k_dense_replace = ["sparse"], 0
    layers = body.layers
    body.layers = torch.nn.ModuleList(it for it in layers if hasattr(it, "self_attn"))
    kept = {name: it.clone() for name, it in model.state_dict().items() if "layers." not in name}
    head = MtpModel(model, 1)
    model.load_state_dict(kept, strict=False)
    body.layers = layers
    return head


def next_states(head: MtpModel, states: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Each state is joined to the token after it."""
    positions = torch.arange(1, ids.shape[1] + 1).expand(ids.shape)
    if "3_5" in head.config.model_type:  # which has three axes
        positions = positions[None]
    return head.forward_layer(0, states, positions, None, input_ids=ids)


@torch.no_grad()
def write_texts(model: Model, prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens, and the hidden states."""
    mask = torch.ones_like(prompts)
    ids = model.generate(
        prompts,
        attention_mask=mask,
        do_sample=False,
        max_new_tokens=ANSWER_TOKENS,
        eos_token_id=[],
        pad_token_id=0,
    )
    states = [model.get_decoder()(it, use_cache=False).last_hidden_state for it in ids.split(BATCH)]
    return ids, torch.cat(states)


def train(head: MtpModel, ids: torch.Tensor, states: torch.Tensor, steps: int) -> None:
    """For two tokens ahead, the second from the layer's own state."""

    def loss() -> torch.Tensor:
        picked = torch.randint(len(ids), (BATCH,))
        own, total = states[picked], torch.zeros(())
        for ahead in (1, 2):
            own = next_states(head, own[:, :-1], ids[picked, ahead:])
            truth = head.shared_head(states[picked, ahead:]).softmax(-1)
            surprise = -truth * head.shared_head(own).log_softmax(-1)
            total = total + surprise[:, PROMPT_TOKENS - 1 :].sum(-1).mean()
        return total

    descend(head.layers, steps, loss)


def save(head: MtpModel, layers: int, output: Path) -> None:
    is_qwen, tensors = head.config.model_type.startswith("qwen"), {}
    for name, values in head.layers[0].state_dict().items():
        module, _, rest = name.partition(".")
        if is_qwen:
            module = {"mtp_block": "layers.0", "post_norm": "norm", **QWEN_NAMES}[module]
            tensors[f"mtp.{module}.{rest}"] = values
        else:
            name = name.removeprefix("mtp_block.").replace("post_norm.", "shared_head.norm.")
            tensors[f"model.layers.{layers}.{name}"] = values
    save_file({name: it.contiguous() for name, it in tensors.items()}, output / "mtp.safetensors")


@torch.no_grad()
def oracle_steps(head: MtpModel, ids: torch.Tensor, states: torch.Tensor, depth: int) -> list[int]:
    """How many drafts each step accepts. The last token that there is room for needs none."""
    steps, known = [], PROMPT_TOKENS + 1
    while (most := min(depth, len(ids) - known - 1)) > 0:
        own, right = states[None, : known - 1], 0
        while right < most:
            last = next_states(head, own, ids[None, 1 : known + right])[:, -1:]
            if head.shared_head(last).argmax() != ids[known + right]:
                break
            own, right = torch.cat([own, last], 1), right + 1
        steps.append(right)
        known += right + 1
    return steps


def ingle_steps(options: argparse.Namespace, ids: torch.Tensor) -> list[int]:
    settings = [f"depth={options.depth}", f"device={options.device}", f"tokens={ANSWER_TOKENS}"]
    prompt = np.int32(ids[:PROMPT_TOKENS]).tobytes()
    command = [options.driver, options.output, *settings]
    done = subprocess.run(command, input=prompt, stdout=subprocess.PIPE, check=True)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    return [line[2] for line in lines if line[0] == "step" and line[1]]


def main(arguments: list[str]) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--texts", type=int, default=512, help="to learn from")
    parser.add_argument("--prompts", type=int, default=16, help="that are held out")
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--device", default="cpu", help="ingle's")
    parser.add_argument("--driver", type=Path, default=ROOT / "build/tests/draft_head_driver")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    manual = "".join(it.read_text() for it in sorted((ROOT / "docs").rglob("*.md")))
    model: Model
    if options.model:
        text = torch.tensor(AutoTokenizer.from_pretrained(options.model)(manual).input_ids)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        shutil.copytree(options.model, options.output)
    else:
        text = torch.tensor(list(manual.encode()))
        model = tiny_model(text, options.steps)
        model.save_pretrained(options.output)
    layers = model.eval().requires_grad_(False).config.get_text_config().num_hidden_layers
    prompts = pieces(text, options.prompts + options.texts, PROMPT_TOKENS).unique(dim=0)
    ids, states = write_texts(model, prompts[torch.randperm(len(prompts))])
    head, held_out = new_layer(model), range(options.prompts)
    untrained = [oracle_steps(head, ids[i], states[i], options.depth) for i in held_out]
    train(head, ids[options.prompts :], states[options.prompts :], options.steps)
    save(head.eval(), layers, options.output)
    expected = [oracle_steps(head, ids[i], states[i], options.depth) for i in held_out]
    got = [ingle_steps(options, ids[i]) for i in held_out]

    alike = sum(own == theirs for own, theirs in zip(got, expected, strict=True))

    def tokens_a_step(answers: list[list[int]]) -> float:
        return 1 + sum(map(sum, answers)) / sum(map(len, answers))

    return {
        "untrained": tokens_a_step(untrained),
        "transformers": tokens_a_step(expected),
        "ingle": tokens_a_step(got),
        "answers alike in every step": alike / len(got),
    }


if __name__ == "__main__":
    for key, figure in main(sys.argv[1:]).items():
        print(f"{key}: {figure:.3f}" + " tokens a step" * ("answers" not in key))
