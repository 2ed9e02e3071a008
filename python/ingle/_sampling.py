"""How an answer is drawn, and when it ends."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _capi, _values
from ._errors import ArgumentError

NUMBERS = [
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
]
COUNTS = {"max_tokens": -1, "min_tokens": 0, "thinking_budget": 1}  # and the least of each
COUNTS |= {"repeat_last_n": 0, "no_repeat_ngram_size": 0}
RANDOM_SEEDS = (-1, 2**32 - 1)  # the second is llama.cpp's


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """What is left as None comes from the model's generation_config.json, or is off. If that
    shapes nothing, temperature is 0.6 and top_p is 0.9."""

    temperature: float | None = None
    """0 takes the likeliest token."""
    top_k: int | None = None
    """0 and -1 turn it off."""
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    """-1 is random."""
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = None
    """By default or with -1, until the model ends its answer or the context window is full."""
    min_tokens: int | None = None
    """No end token, stop token or stop string ends the answer sooner."""
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    """These end the answer, and are left out of its text."""
    ignore_eos: bool = False
    logprobs: int | None = None
    """Give each token's log-probability, with so many alternatives (0 to 20)."""
    prompt_logprobs: bool = False
    thinking_budget: int | None = None
    """Close the reasoning after so many tokens, 1 or more."""
    regex: str | None = None
    """The answer's whole text matches this pattern."""
    choice: Sequence[str] | None = None
    """The answer is one of these."""
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""
    repeat_last_n: int | None = None
    """The penalties count only so many of the latest tokens. 0: all."""
    no_repeat_ngram_size: int | None = None
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    lora: str | None = None
    """The name of one of the model's adapters."""
    priority: int = 0
    """A request with a lower number goes first."""


def pattern_of(choices: Sequence[str]) -> bytes:
    """A regular expression that matches each of them, and nothing else."""
    if isinstance(choices, str) or not choices:
        raise ArgumentError("choice must be a list of at least one string")
    return b"|".join(
        re.sub(rb"[^\w\x80-\xff]", lambda byte: rb"\x%02x" % ord(byte[0]), text)
        for text in (_values.utf8("a choice", choice) for choice in choices)
    )


def apply(params: SamplingParams, options: Any) -> None:
    """Changes an ingle_request_options that holds the model's defaults."""
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    sampling = options.sampling
    for name in NUMBERS:
        if getattr(params, name) is not None:
            setattr(sampling, name, _values.real(name, getattr(params, name)))
    if params.top_k is not None:
        sampling.top_k = max(0, _values.integer("top_k", params.top_k, range(-1, 2**31)))
    if params.seed is not None:
        sampling.seed = seed = _values.integer("seed", params.seed, range(-(2**63), 2**64))
        sampling.has_seed = seed not in RANDOM_SEEDS
    biases = [
        (_values.integer("a token", token), _values.real("a bias", bias))
        for token, bias in (params.logit_bias or {}).items()
    ]
    sampling.logit_bias = (_capi.TokenValue * len(biases))(*biases)
    sampling.logit_bias_count = len(biases)
    for name, least in COUNTS.items():
        if (count := getattr(params, name)) is not None:
            setattr(options, name, _values.integer(name, count, range(least, 2**31)))
    if params.stop is not None:
        stops = [params.stop] if isinstance(params.stop, str) else list(params.stop)
        options.stop, options.stop_count = _values.strings("stop", stops), len(stops)
    if params.stop_token_ids is not None:
        ids = _values.tokens(params.stop_token_ids)
        options.stop_tokens, options.stop_token_count = ids, len(ids)
    if params.bad_words is not None:
        words = [params.bad_words] if isinstance(params.bad_words, str) else list(params.bad_words)
        options.bad_words, options.bad_word_count = _values.strings("bad_words", words), len(words)
    if params.allowed_token_ids is not None:
        ids = _values.tokens(params.allowed_token_ids)
        options.allowed_tokens, options.allowed_token_count = ids, len(ids)
    options.lora = _values.string("lora", params.lora)
    options.regex = _values.string("regex", params.regex)
    if params.choice is not None:
        if params.regex is not None:
            raise ArgumentError("give regex or choice, not both")
        options.regex = pattern_of(params.choice)
    if params.cache_salt is not None:
        digest = hashlib.sha256(_values.utf8("cache_salt", params.cache_salt)).digest()
        options.cache_scope = int.from_bytes(digest[:8])
    options.priority = _values.integer("priority", params.priority)
    options.ignore_eos = params.ignore_eos
    options.prompt_logprobs = params.prompt_logprobs
    options.logprobs = params.logprobs is not None and params.logprobs is not False
    options.top_logprobs = _values.integer("logprobs", params.logprobs or 0)
