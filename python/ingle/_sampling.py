"""How an answer is drawn, and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _capi, _values

NUMBERS = [
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """What is left as None comes from the model's generation_config.json, or is off."""

    temperature: float | None = None
    """0 takes the likeliest token."""
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = None
    """By default, until the model ends its answer or the window is full."""
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """Give each token's log-probability, with so many alternatives (0 to 20)."""
    prompt_logprobs: bool = False
    thinking_budget: int | None = None
    """Close the reasoning after so many tokens, 1 or more."""


def apply(params: SamplingParams, options: Any) -> None:
    """Changes an ingle_request_options that holds the model's defaults."""
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be SamplingParams, not {type(params).__name__}")
    sampling = options.sampling
    for name in NUMBERS:
        if getattr(params, name) is not None:
            setattr(sampling, name, _values.real(name, getattr(params, name)))
    if params.top_k is not None:
        sampling.top_k = _values.integer("top_k", params.top_k)
    if params.seed is not None:
        sampling.has_seed = True
        sampling.seed = _values.integer("seed", params.seed, range(-(2**63), 2**64))
    biases = [
        (_values.integer("a token", token), _values.real("a bias", bias))
        for token, bias in (params.logit_bias or {}).items()
    ]
    sampling.logit_bias = (_capi.TokenValue * len(biases))(*biases)
    sampling.logit_bias_count = len(biases)
    for name, allowed in [("max_tokens", range(2**31)), ("thinking_budget", range(1, 2**31))]:
        if getattr(params, name) is not None:
            setattr(options, name, _values.integer(name, getattr(params, name), allowed))
    stop = () if params.stop is None else params.stop
    stops = [stop] if isinstance(stop, str) else list(stop)
    options.stop, options.stop_count = _values.strings("stop", stops), len(stops)
    options.ignore_eos = params.ignore_eos
    options.prompt_logprobs = params.prompt_logprobs
    options.logprobs = params.logprobs is not None and params.logprobs is not False
    options.top_logprobs = _values.integer("logprobs", params.logprobs or 0)
