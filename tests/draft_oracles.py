"""What transformers and mlx-vlm make of draft heads. Each oracle is a function of a text and of the
drafts that follow it, and gives the logits from which each of those drafts comes."""

import importlib
import subprocess
import sys
import types
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModel, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpModel

from checkpoints import model_class, read_config
from support import cached

MLX_VLM = "0.8.6"


def load(folder):
    config = AutoConfig.from_pretrained(folder)
    return model_class(config).from_pretrained(folder, dtype=torch.float32).eval()


def states_of(model, text, **more):
    return model(torch.tensor([text]), output_hidden_states=True, use_cache=False, **more)


def load_mtp(model):
    """transformers knows the numbers of the layers of published checkpoints alone."""
    text = model.config.get_text_config()
    text.num_mtp_layers, text.mtp_layer_types = 1, ["full_attention"]
    text.mtp_mlp_layer_types = ["sparse"]
    if text.model_type.startswith("glm"):
        text.first_k_dense_replace = 0
        model._keys_to_ignore_on_load_unexpected = [rf"layers\.{text.num_hidden_layers}\..*"]
    body = model.get_decoder()  # it takes the kind of norm from the last layer
    attending = [it for it in body.layers if hasattr(it, "self_attn")]
    with mock.patch.object(body, "layers", torch.nn.ModuleList(attending)):
        return MtpModel.from_pretrained(model).eval()


def mtp(folder):
    model = load(folder)
    head = load_mtp(model)

    @torch.no_grad()
    def logits(text, drafts):
        states, rows = states_of(model, text[:-1]).hidden_states[-1], []
        for count in range(len(drafts)):
            ids = torch.tensor([[*text[1:], *drafts[:count]]])
            positions = torch.arange(1, ids.shape[1] + 1)[None]
            if "mrope_section" in head.config.rope_parameters or "3_5" in head.config.model_type:
                positions = positions[None]
            last = head.forward_layer(0, states, positions, None, input_ids=ids)[:, -1:]
            states = torch.cat([states, last], 1)
            rows.append(head.shared_head(last)[0, 0])
        return torch.stack(rows).numpy()

    return logits


def assistant(folder, draft):
    model = load(folder)
    head = Gemma4AssistantForCausalLM.from_pretrained(draft).eval()
    window = model.config.get_text_config().sliding_window

    @torch.no_grad()
    def logits(text, drafts):
        result, rows = states_of(model, text[:-1], return_shared_kv_states=True), []
        caches, state = dict(result.shared_kv_states), result.hidden_states[-1][:, -1:]
        # As much as the model's own cache keeps.
        caches["sliding_attention"] = [it[:, :, 1 - window :] for it in caches["sliding_attention"]]
        for token in [text[-1], *drafts[:-1]]:
            both = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            position = torch.tensor([[len(text) - 1]])
            result = head(inputs_embeds=both, position_ids=position, shared_kv_states=caches)
            state = result.last_hidden_state
            rows.append(result.logits[0, 0])
        return torch.stack(rows).numpy()

    return logits


def layer_inputs(model, text, layers):
    states = states_of(model, text[:-1]).hidden_states
    return torch.cat([states[it] for it in layers], -1)


def block_of(config, text):
    return [[text[-1]] + [config.mask_token_id] * (config.block_size - 1)]


def muse_dflash(folder, draft):
    from transformers.cache_utils import DFlashCache

    model, head = load(folder), AutoModel.from_pretrained(draft).eval()

    @torch.no_grad()
    def logits(text, drafts):
        context = layer_inputs(model, text, [it + 1 for it in head.config.target_layer_ids])
        noise = model.get_input_embeddings()(torch.tensor(block_of(head.config, text)))
        cache = DFlashCache(config=head.config)
        cache.set_previous_accepted_tokens(context.shape[1])
        states = head(noise_embeds=noise, context_hidden_states=context, cache=cache)
        return model.lm_head(states.last_hidden_state)[0, 1 : 1 + len(drafts)].numpy()

    return logits


def mlx_vlm_drafter(name):
    """The package has dozens of dependencies, and the drafters need none, but for its __init__."""

    def write(folder):
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*command, f"--target={folder}", f"mlx-vlm=={MLX_VLM}"], check=True)

    root = cached(f"mlx-vlm-{MLX_VLM}", write)
    for path in ["mlx_vlm", "mlx_vlm/speculative", "mlx_vlm/speculative/drafters"]:
        package = types.ModuleType(path.replace("/", "."))
        package.__path__ = [str(root / path)]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(f"mlx_vlm.speculative.drafters.{name}")


def mlx_layer(kind, module):
    import mlx.core as mx

    layer = kind(1, 1)
    layer.weight = mx.array(module.weight.detach().numpy())
    return layer


def z_lab_dflash(folder, draft):
    import mlx.core as mx
    from mlx import nn

    package, model = mlx_vlm_drafter("qwen3_dflash"), load(folder)
    # With None it chooses for each layer, as z-lab's own code, vLLM and SGLang do by default.
    head = package.Model(package.ModelConfig.from_dict({"is_causal": None} | read_config(draft)))
    head.load_weights(str(draft / "model.safetensors"))
    head.embed_tokens = mlx_layer(nn.Embedding, model.model.embed_tokens)
    head.lm_head = mlx_layer(nn.Embedding, model.lm_head).as_linear

    @torch.no_grad()
    def logits(text, drafts):
        context = layer_inputs(model, text, [it + 1 for it in head.config.target_layer_ids])
        block = mx.array(block_of(head.config, text))
        return np.array(head(block, mx.array(context.numpy()), head.make_cache()))[0, 1:][
            : len(drafts)
        ]

    return logits


def eagle3(folder, draft):
    """mlx-vlm reads the layout of `speculators`, and has no defaults that follow the model."""
    import mlx.core as mx
    from mlx import nn

    package, model, config = mlx_vlm_drafter("eagle3"), load(folder), read_config(draft)
    layers = model.config.num_hidden_layers
    usual = {"eagle_aux_hidden_state_layer_ids": [2, layers // 2, layers - 3]}
    usual |= {"transformer_layer_config": config}
    head = package.Model(package.ModelConfig.from_dict(usual | config))
    head.embed_tokens = None
    tensors = head.sanitize(mx.load(str(draft / "model.safetensors")))
    head.load_weights([(name.replace("midlayer", "layers.0"), it) for name, it in tensors.items()])
    target = types.SimpleNamespace(embed_tokens=mlx_layer(nn.Embedding, model.model.embed_tokens))
    tokens = np.array(head._draft_to_target(mx.arange(head.draft_vocab_size), mx.int32))

    @torch.no_grad()
    def logits(text, drafts):
        head.reset(target)
        state = mx.array(layer_inputs(model, text, head.config.target_layer_ids).numpy())
        rows = np.full((len(drafts), model.config.vocab_size), -np.inf)
        for row, ids in zip(rows, [text[1:], *([it] for it in drafts)], strict=False):
            state = head._forward_tokens(mx.array([list(ids)]), state, mx.int32)[:, -1:]
            row[tokens] = np.array(head._logits(state))[0, 0]
        return rows

    return logits
