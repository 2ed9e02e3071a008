"""What transformers makes of images, for the checkpoints of vision_checkpoints.py."""

import base64
import functools
import io
import json
from pathlib import Path

import numpy as np

import checkpoints
from forward import IDS
from vision_checkpoints import FAMILIES, made, make_processor, picture, seeing

# Widths and heights: not square, tiny, halfway between two sizes, huge, and thin either way.
SIZES = [(203, 131), (75, 160), (1, 1), (9, 5), (70, 126), (1000, 750), (1500, 11), (4, 410)]
SHOWN = SIZES[:2]  # in the conversation
TOO_THIN = (1407, 7)  # for some
REPLY = 3  # tokens


def image_part(pixels):
    from PIL import Image

    Image.fromarray(np.asarray(pixels)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def conversation(image):
    """Two turns with an image each. `image(index)` makes its part."""

    def text(words):
        return {"type": "text", "text": words}

    return [
        {"role": "user", "content": [text("Look:"), image(0), text(" what is it?")]},
        {"role": "assistant", "content": "Waves."},
        {"role": "user", "content": [image(1), text("And this?")]},
    ]


def raster_patches(name, inputs, index=0):
    """[tile, row, column, y, x, channel], from a processor's output for one image."""
    family = FAMILIES[name]
    values = inputs["pixel_values"].float().numpy()
    side = family.tower.get("patch_size", family.pixels.get("patch_size", 14))
    if "image_grid_thw" in inputs:
        _, down, across = inputs["image_grid_thw"][index].tolist()
        squares = values.reshape(down // 2, across // 2, 2, 2, 3, 2, side, side)[:, :, :, :, :, 0]
        return squares.transpose(0, 2, 1, 3, 5, 6, 4).reshape(1, down, across, side, side, 3)
    if "image_position_ids" in inputs:
        places = inputs["image_position_ids"][index].numpy()
        across, down = places.max(axis=0) + 1
        side *= 3 if name == "gemma4_unified" else 1
        kept = values[index, : across * down].reshape(1, down, across, side, side, 3)
        return kept if name == "gemma4_unified" else 2 * (kept - 0.5)  # as the model does
    tiles = values.reshape(-1, *values.shape[-3:])
    down, across = (size // side for size in tiles.shape[-2:])
    tiles = tiles[:, :, : down * side, : across * side].reshape(-1, 3, down, side, across, side)
    return tiles.transpose(0, 2, 4, 3, 5, 1)


def run_model(folder, inputs, adapter=None):
    """The features that the language model is given, its reply and every token's logits."""
    import torch
    from transformers import AutoConfig

    model, loading = checkpoints.model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"]
    if adapter:
        import peft

        peft.PeftModel.from_pretrained(model, adapter)  # in place
    model, given = getattr(model, "thinker", model), {}
    decoder = next(it for it in model.modules() if hasattr(it, "embed_tokens"))
    decoder.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True)
    inputs = {key: it.float() if it.is_floating_point() else it for key, it in inputs.items()}
    is_image = inputs["input_ids"][0] == model.config.image_token_id
    with torch.no_grad():
        for step in range(REPLY + 1):
            logits = model(**inputs, use_cache=False).logits[0]
            if step == 0:
                deep = given.get("deepstack_visual_embeds") or []
                features = torch.cat([given["inputs_embeds"][0, is_image], *deep], dim=1)
            if step < REPLY:
                last = {"input_ids": logits[-1, : checkpoints.END].argmax(), "attention_mask": 1}
                for key in {*last, "token_type_ids", "mm_token_type_ids"} & set(inputs):
                    inputs[key] = torch.cat([inputs[key], torch.tensor([[last.get(key, 0)]])], 1)
        plain = model(torch.tensor([IDS])).logits[0]
    return {"features": features, "ids": inputs["input_ids"][0], "logits": logits, "plain": plain}


def write_answers(name, source, adapter, folder):
    from PIL import Image

    processor = make_processor(FAMILIES[name], source)
    arrays, prompts = {}, {}

    def process(text, sizes):
        images = [Image.fromarray(picture(*size)) for size in sizes]
        return processor(text=[text], images=[images], return_tensors="pt")

    for size in [] if adapter else [*SIZES, TOO_THIN]:
        try:
            inputs = process(FAMILIES[name].image, [size])
        except ValueError:
            continue
        arrays[str(size)] = raster_patches(name, inputs)
        prompts[str(size)] = inputs["input_ids"][0].tolist()
    messages = conversation(lambda _: {"type": "image"})
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    arrays |= run_model(source, process(text, SHOWN), adapter)
    folder.mkdir()
    np.savez(folder / "arrays.npz", **arrays)
    (folder / "prompts.json").write_text(json.dumps(prompts))


@functools.cache
def answers(name, adapter=None):
    """By str(size), the patches of an image and the ids that stand for it. Of the conversation, the
    `features` of its images, its `ids` with REPLY more, and their `logits`. The logits of
    forward.IDS are `plain`."""
    source = seeing(name)
    recipe = source.name, adapter, Path(__file__).read_bytes()
    folder = made(f"seen-{name}", recipe, functools.partial(write_answers, name, source, adapter))
    return dict(np.load(folder / "arrays.npz")), json.loads((folder / "prompts.json").read_text())
