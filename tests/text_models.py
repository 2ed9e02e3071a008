"""Tiny random embedders and rerankers, and what sentence-transformers makes of some texts.

The folders lie in the test cache, and must not be changed. Each has the oracle's expected.json.
"""

import base64
import json
import string
from pathlib import Path

import numpy as np

from checkpoints import made
from support import INGLE, output

STORY = "the quick brown fox jumps over the lazy dog, and runs. "
TEXTS = [
    "Hello, World!",
    "a",
    "Café 中文 <pad> ﬁne",
    STORY,
    STORY * 4,
]  # the last passes 128 tokens
QUERY = "who jumps?"
LIMIT = 240
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "max_position_embeddings": 258}
DISTIL = {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 256}
MODERN = SIZES | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 16}
MODERN |= dict.fromkeys(["cls_token_id", "sep_token_id", "bos_token_id", "eos_token_id"], 2)
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 1024}
GEMMA = DECODER | {"use_bidirectional_attention": True, "sliding_window": 16}
GEMMA |= {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}
PROMPTS = {"query": "ask: ", "document": "text: "}
# The family, its settings, its tokenizer, and its modules or else its number of labels.
EMBEDDERS = {
    "bert": ("bert", SIZES, "wordpiece", ["mean", "normalize"]),
    "roberta": ("roberta", SIZES | {"type_vocab_size": 1}, "bytes", ["cls", "tanh"]),
    "xlm-roberta": (
        "xlm-roberta",
        SIZES | {"type_vocab_size": 1},
        "unigram",
        ["mean-after-prompt"],
    ),
    "mpnet": ("mpnet", SIZES, "wordpiece", ["mean", "normalize"]),
    "distilbert": ("distilbert", DISTIL, "wordpiece", ["max", "normalize", "tanh", "layer-norm"]),
    "modernbert": ("modernbert", MODERN, "bytes", ["mean"]),
    "nomic": ("nomic_bert", SIZES, "wordpiece", ["mean"]),
    "gemma": ("gemma3_text", GEMMA, "bytes", ["mean", "linear", "linear", "normalize"]),
}
RERANKERS = {
    "bert-pairs": ("bert", SIZES, "wordpiece", 1),
    "xlm-roberta-pairs": ("xlm-roberta", SIZES | {"type_vocab_size": 1}, "unigram", 1),
    "distilbert-pairs": ("distilbert", DISTIL, "wordpiece", 2),
    "modernbert-pairs": ("modernbert", MODERN | {"classifier_pooling": "mean"}, "bytes", 1),
    "Qwen3-Reranker": ("qwen3", DECODER, "chat", 0),
    "qwen3-pairs": ("qwen3", DECODER, "chat", 1),
}
NAMES = [*EMBEDDERS, *RERANKERS]
BYTE_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
# From Qwen3-Reranker's model card.
QWEN3 = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def xlm_metadata():
    from vocabularies import gguf_metadata, llama_cpp_source

    return gguf_metadata(llama_cpp_source() / "models/ggml-vocab-nomic-bert-moe.gguf")


def xlm_parts(charsmap):
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
    encoded = base64.b64encode(bytes(charsmap)).decode()
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": encoded},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, space],
        },
        "decoder": space,
    }


def make_tokenizer(kind):
    import tokenizers
    import transformers

    letters = string.ascii_lowercase
    if kind == "wordpiece":
        words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "the", "##ck", *",.!?:中", *letters]
        words += ["##" + letter for letter in letters]
        return transformers.BertTokenizer({word: at for at, word in enumerate(words)})
    if kind == "unigram":
        pieces = [*BYTE_SPECIALS[:4], "▁", "▁the", "ck", *",.!?:", *letters, "<mask>"]
        charsmap = bytes(xlm_metadata()["tokenizer.ggml.precompiled_charsmap"])
        scored = [(piece, -1 - at / 16) for at, piece in enumerate(pieces)]
        return transformers.XLMRobertaTokenizer(scored, _spm_precompiled_charsmap=charsmap)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("y", "e"), ("ye", "s"), ("n", "o")]
    words = [*BYTE_SPECIALS, *alphabet, "ye", "yes", "no"]
    vocabulary = {word: at for at, word in enumerate(words)}
    if kind == "bytes":
        return transformers.RobertaTokenizer(vocabulary, merges)
    controls = ["<|im_start|>", "<|im_end|>"]
    return transformers.Qwen2Tokenizer(vocabulary, merges, extra_special_tokens=controls)


def save_network(folder, family, settings, kind, head):
    import torch
    import transformers

    tokenizer = make_tokenizer(kind)
    tokenizer.model_max_length = 1024 if kind == "chat" else LIMIT
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    model = head.from_config(transformers.AutoConfig.for_model(family, **settings, **ids))
    for name, values in model.named_parameters():  # so that every weight matters
        is_gain = values.ndim == 1 and name.endswith("weight") and family != "gemma3_text"
        spread = 1 if "relative" in name else 0.3 if values.ndim == 1 else 0.15
        values.data.normal_(is_gain, spread)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def write_embedder(folder, family, settings, kind, steps):
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    save_network(folder, family, settings, kind, transformers.AutoModel)
    makers = {
        "normalize": modules.Normalize,
        "tanh": lambda: modules.Dense(64, 48),
        "linear": lambda: modules.Dense(64, 64, bias=False, activation_function=None),
        "layer-norm": lambda: modules.LayerNorm(48),
    }
    mode, _, after = steps[0].partition("-")
    parts = [modules.Transformer(str(folder)), modules.Pooling(64, mode, include_prompt=not after)]
    model = SentenceTransformer(
        modules=parts + [makers[step]() for step in steps[1:]], device="cpu"
    )
    model.prompts = PROMPTS
    model.save(str(folder), create_model_card=False)
    with torch.no_grad():
        return {
            "plain": model.encode(TEXTS).tolist(),
            "query": model.encode(TEXTS[:3], prompt_name="query").tolist(),
            "cut": model.encode([STORY * 20]).tolist(),
        }


def write_reranker(folder, family, settings, kind, labels):
    import torch
    import transformers
    from sentence_transformers import CrossEncoder

    head = transformers.AutoModelForSequenceClassification
    head = head if labels else transformers.AutoModelForCausalLM
    settings = settings | {"num_labels": labels or 2}
    model, tokenizer = save_network(folder, family, settings, kind, head)
    if kind != "chat":
        pairs = [(QUERY, text) for text in TEXTS] + [(QUERY, STORY * 20), (STORY * 9, STORY * 7)]
        oracle = CrossEncoder(str(folder), device="cpu")
        scores = oracle.predict(pairs, apply_softmax=labels == 2).reshape(len(pairs), -1)[:, -1]
        return {"plain": scores[:-2].tolist(), "cut": scores[-2:].tolist()}
    scores = []
    for text in TEXTS:
        logits = model(**tokenizer(QWEN3.format(QUERY, text), return_tensors="pt")).logits[0]
        yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
        scores.append(
            torch.sigmoid(logits[0] if labels else logits[-1, yes] - logits[-1, no]).item()
        )
    return {"plain": scores}


def text_model(name):
    def write(folder):
        maker = write_embedder if name in EMBEDDERS else write_reranker
        results = maker(folder / name, *(EMBEDDERS | RERANKERS)[name])
        (folder / name / "expected.json").write_text(json.dumps(results))

    return made("text", (name, Path(__file__).read_bytes()), write) / name


def expected(name, case="plain"):
    return np.array(json.loads((text_model(name) / "expected.json").read_text())[case])


def embed(model, texts, *flags, env=None):
    lines = output(INGLE, "embed", model, *flags, "--", *texts, env=env).splitlines()
    return np.array([json.loads(line) for line in lines])


def distance(got, wanted):
    """The largest error of a row, as a share of its length; or of a score."""
    assert got.shape == wanted.shape
    if wanted.ndim == 1:
        return np.abs(got - wanted).max()
    return (np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()


def error_on(name, device, *flags, model=None, env=None):
    query = ["--query", QUERY] if name in RERANKERS else []
    got = embed(model or text_model(name), TEXTS, "--device", device, *query, *flags, env=env)
    return distance(got, expected(name))
