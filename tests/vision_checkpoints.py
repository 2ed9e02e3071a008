"""Tiny random checkpoints that see images, each with a tokenizer, a template and a processor."""

import copy
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

import checkpoints
import families
from checkpoints import END, SIZES


class Family(NamedTuple):
    text: dict  # the language model's settings
    tower: dict  # vision_config
    outer: dict  # the rest of config.json; a value that is a special token becomes its id
    classes: str  # of the processor, and of those that it holds
    pixels: dict  # the image processor's settings
    tokens: str  # special ones
    image: str  # as the template writes one
    processor: dict = {}
    names: dict = {}  # that the tokenizer has for special tokens


HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 100}
SIGLIP = LAYERS | {"hidden_size": 144, "patch_size": 14}
SMOLVLM = Family(
    {},
    SIGLIP | {"image_size": 56},
    {"scale_factor": 2, "image_token_id": "<image>"},
    "Idefics3Processor Idefics3ImageProcessorPil",
    {"size": {"longest_edge": 150}, "max_image_size": {"longest_edge": 56}},
    "<image> <fake_token_around_image> <global-img> <end_of_utterance> "
    + " ".join(f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)),
    "<image>",
    {"image_seq_len": 4},
)

QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
BLOCKS = {"depth": 3, "num_heads": 2, "intermediate_size": 100, "out_hidden_size": 128}
QWEN2 = Family(
    families.MULTIMODAL["qwen2_vl"],
    {"depth": 2, "num_heads": 2, "embed_dim": 160, "mlp_ratio": 2, "hidden_size": 128},
    QWEN_TOKENS,
    "Qwen2VLProcessor Qwen2VLImageProcessorPil video_processor=Qwen2VLVideoProcessor",
    {"size": {"shortest_edge": 4 * 28 * 28, "longest_edge": 40 * 28 * 28}},
    " ".join(QWEN_TOKENS.values()),
    "<|vision_start|><|image_pad|><|vision_end|>",
)
QWEN3 = QWEN2._replace(
    tower=BLOCKS | {"hidden_size": 144, "num_position_embeddings": 36},
    classes="Qwen3VLProcessor Qwen2VLImageProcessorPil video_processor=Qwen3VLVideoProcessor",
    pixels=HALVES | {"patch_size": 16, "size": {"shortest_edge": 4096, "longest_edge": 40960}},
)
DEEP = QWEN3.tower | {"deepstack_visual_indexes": [0, 1]}
AUDIO_NAMES = {"audio_token": "<|a|>", "audio_bos_token": "<|a>", "audio_eos_token": "<a|>"}

GLM_TOKENS = {
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
}
GLM = Family(
    families.GLM4V,
    BLOCKS | {"depth": 2, "hidden_size": 64, "image_size": 84},
    GLM_TOKENS,
    "Glm4vProcessor Glm4vImageProcessorPil video_processor=Glm4vVideoProcessor",
    {"size": {"shortest_edge": 8 * 28 * 28, "longest_edge": 80 * 28 * 28}},
    " ".join(GLM_TOKENS.values()),
    "<|begin_of_image|><|image|><|end_of_image|>",
)

GEMMA4_NAMES = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
GEMMA4_NAMES |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
GEMMA4 = Family(
    families.GEMMA4_SMALL,
    LAYERS
    | {"hidden_size": 48, "head_dim": 64, "num_key_value_heads": 2, "patch_size": 4}
    | {"position_embedding_size": 256, "use_clipped_linears": True},
    {"image_token_id": "<|image|>", "video_token_id": "<|video|>", "audio_token_id": "<|audio|>"},
    "Gemma4Processor Gemma4ImageProcessorPil video_processor=Gemma4VideoProcessor "
    "feature_extractor=Gemma4AudioFeatureExtractor",
    {"max_soft_tokens": 70, "patch_size": 4},
    " ".join([*GEMMA4_NAMES.values(), "<|video|>"]),
    "<|image|>",
    names=GEMMA4_NAMES,
)
GEMMA3_NAMES = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
MISTRAL3 = Family(
    families.MULTIMODAL["mistral3"],
    LAYERS | {"hidden_size": 128, "patch_size": 14, "hidden_act": "silu", "image_size": 154},
    {"image_token_index": "[IMG]"},
    "PixtralProcessor PixtralImageProcessorPil",
    {"size": {"longest_edge": 154}, "patch_size": 14},
    "[IMG] [IMG_BREAK] [IMG_END]",
    "[IMG]",
    {"patch_size": 14, "spatial_merge_size": 2},
)

FAMILIES = {
    "idefics3": SMOLVLM,
    "smolvlm": SMOLVLM._replace(
        tower=SIGLIP | {"image_size": 88, "hidden_size": 64},  # with pixels that no patch has
        outer=SMOLVLM.outer | {"scale_factor": 3},
        classes="SmolVLMProcessor SmolVLMImageProcessorPil video_processor=SmolVLMVideoProcessor",
        pixels={"size": {"longest_edge": 176}, "max_image_size": {"longest_edge": 88}},
    ),
    "qwen2_vl": QWEN2,
    "qwen2_5_vl": QWEN2._replace(
        tower=BLOCKS | {"hidden_size": 160, "window_size": 56, "fullatt_block_indexes": [1]},
        classes=QWEN2.classes.replace("Qwen2VLProcessor", "Qwen2_5_VLProcessor"),
    ),
    "qwen3_vl": QWEN3._replace(text=families.MULTIMODAL["qwen3_vl"], tower=DEEP),
    "qwen3_vl_moe": QWEN3._replace(  # DeepStack reaches its last layer
        text=families.MULTIMODAL["qwen3_vl_moe"] | {"num_hidden_layers": 2},
        tower=DEEP | {"deepstack_visual_indexes": [2, 0]},
    ),
    "qwen3_5": QWEN3._replace(text=families.MULTIMODAL["qwen3_5"]),
    "qwen3_5_moe": QWEN3._replace(text=families.MULTIMODAL["qwen3_5_moe"]),
    "qwen3_omni_moe": QWEN3._replace(
        text=families.MULTIMODAL["qwen3_omni_moe"],
        tower=DEEP,
        outer=QWEN_TOKENS | {"audio_config": checkpoints.ENCODER, "audio_token_id": "<|a|>"},
        classes="Qwen3OmniMoeProcessor Qwen2VLImageProcessorPil "
        "video_processor=Qwen2VLVideoProcessor feature_extractor=WhisperFeatureExtractor",
        tokens=" ".join([QWEN3.tokens, *AUDIO_NAMES.values()]),
        names=AUDIO_NAMES
        | {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
        | {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"},
    ),
    "gemma3": Family(
        families.GEMMA3,
        SIGLIP | {"image_size": 112, "vision_use_head": False},
        {"mm_tokens_per_image": 16, "image_token_index": "<image_soft_token>"},
        "Gemma3Processor Gemma3ImageProcessorPil",
        {"size": {"height": 112, "width": 112}},
        " ".join(GEMMA3_NAMES.values()),
        "<start_of_image>",
        {"image_seq_length": 16},
        GEMMA3_NAMES,
    ),
    "gemma4": GEMMA4,
    "gemma4-large": GEMMA4._replace(
        text=families.GEMMA4_LARGE,  # whose sliding window is shorter than an image
        tower=GEMMA4.tower
        | {"head_dim": 72, "num_key_value_heads": 1}
        | {"use_clipped_linears": False, "standardize": True},
    ),
    "gemma4_unified": GEMMA4._replace(
        text=families.MULTIMODAL["gemma4_unified"],
        tower={"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 70},
        classes="Gemma4UnifiedProcessor Gemma4UnifiedImageProcessor "
        "video_processor=Gemma4UnifiedVideoProcessor "
        "feature_extractor=Gemma4UnifiedAudioFeatureExtractor",
    ),
    "glm4v": GLM,
    "glm4v_moe": GLM._replace(
        text=families.MULTIMODAL["glm4v_moe"], tower=GLM.tower | {"attention_bias": True}
    ),
    "glm46v": GLM._replace(classes=GLM.classes.replace("Glm4v", "Glm46V")),
    "mistral3": MISTRAL3,
    "mistral3-gelu": MISTRAL3._replace(
        text={},
        tower=MISTRAL3.tower | {"hidden_act": "gelu"},
        outer=MISTRAL3.outer | {"multimodal_projector_bias": True},
    ),
    "llama4": Family(
        families.LLAMA4 | {"interleave_moe_layer_step": 2},
        LAYERS
        | {"hidden_size": 176, "intermediate_size": 704, "image_size": 56, "vision_output_dim": 64}
        | {"projector_input_dim": 64, "projector_output_dim": 64},
        {"image_token_index": "<|patch|>"},
        "Llama4Processor Llama4ImageProcessor",
        {"size": {"height": 56, "width": 56}, "max_patches": 6},
        "<|image|> <|patch|> <|image_start|> <|image_end|> "
        "<|tile_x_separator|> <|tile_y_separator|>",
        "<|image|>",
    ),
}
# Between them, they have every op and option of every encoder, and of what follows it.
COVERING = [
    "idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4", "gemma4_unified", "glm4v",
    "mistral3-gelu", "llama4",
]  # fmt: skip

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def picture(width, height, seed=0):
    """[height, width, 3] bytes: waves that differ in each direction and channel, and noise."""
    dice = np.random.default_rng([width, height, seed])
    across, down = dice.uniform(2, 9, (2, 3))
    waves = np.sin(np.linspace(0, 1, width)[:, None] * across).astype(np.float32)
    waves = waves + np.cos(np.linspace(0, 1, height)[:, None, None] * down).astype(np.float32)
    return (waves * 48 + 96).astype(np.uint8) + dice.integers(0, 64, waves.shape, np.uint8)


def made(label, recipe, write):
    """As in checkpoints.py, for this file too."""
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
    return checkpoints.made(label, (digest, recipe), write)


def make_processor(family, folder):
    """From the tokenizer in `folder`."""
    import transformers
    from transformers.models.smolvlm import processing_smolvlm

    processing_smolvlm.num2words = True  # which only videos need
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=dict(family.names)
    )
    tokenizer.add_tokens(family.tokens.split(), special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    whole, pixels, *others = family.classes.split()
    parts = {"image_processor": getattr(transformers, pixels)(**copy.deepcopy(family.pixels))}
    parts |= {key: getattr(transformers, name)() for key, name in (it.split("=") for it in others)}
    template = tokenizer.chat_template = TEMPLATE.replace("IMAGE", family.image)
    return getattr(transformers, whole)(
        tokenizer=tokenizer, chat_template=template, **parts, **family.processor
    )


def make_config(kind, family, tokenizer):
    from transformers import AutoConfig

    ends = {"bos_token_id": None, "eos_token_id": END, "pad_token_id": END}
    text = families.with_every_expert(SIZES | ends | family.text)  # so that no choice is a tie
    outer = {
        key: tokenizer.convert_tokens_to_ids(value) if isinstance(value, str) else value
        for key, value in family.outer.items()
    }
    outer |= {"text_config": text, "vision_config": family.tower}
    outer["tie_word_embeddings"] = text.get("tie_word_embeddings", kind.startswith("gemma"))
    if kind == "qwen3_omni_moe":
        outer = {"thinker_config": outer, "enable_audio_output": False}
    return AutoConfig.for_model(kind, **copy.deepcopy(outer))


def mean_and_spread(kind, name):
    if not any(word in name for word in ("vis", "connector", "projector")):
        return checkpoints.mean_and_spread(kind, name)
    if name.endswith(("_min", "_max")):
        return 2 if name.endswith("_max") else -2, 0.25
    if name.endswith("q_norm.weight"):
        return 0.15, 0.04
    if name.endswith(("weight", "_scale")) and any(w in name for w in ("norm", "ln", "std")):
        return 0 if "mm_soft" in name else 1, 0.25
    return 0, 0.5 if "pos" in name.replace("post", "") else 0.25 if "bias" in name else 0.08


def seeing(name="idefics3", dtype="float32"):
    """A checkpoint of one of FAMILIES, with a token for each byte."""
    kind, family = name.partition("-")[0], FAMILIES[name]

    def write(folder):
        import torch

        folder.mkdir()
        checkpoints.save_tokenizer(folder)
        processor = make_processor(family, folder)
        config = make_config(kind, family, processor.tokenizer)
        model = checkpoints.model_class(config).from_config(config, dtype=torch.float32)
        random = torch.Generator().manual_seed(0)
        saved = model.state_dict()
        for key, values in [*model.named_parameters(), *model.named_buffers()]:
            if key in saved and values.is_floating_point():
                values.data.normal_(*mean_and_spread(kind, key), generator=random)
        (model if dtype == "float32" else model.to(getattr(torch, dtype))).save_pretrained(folder)
        processor.save_pretrained(folder)
        if kind in ("idefics3", "qwen2_5_vl", "gemma3"):  # as transformers 4 saved it
            settings = json.loads((folder / "processor_config.json").read_text())
            pixels = settings.pop("image_processor")
            (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
            (folder / "processor_config.json").write_text(json.dumps(settings))

    return made(f"seeing-{name}", (dtype, family), write)
