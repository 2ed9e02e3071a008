"""ingle_model_load and ingle_inspect: options, memory, and what a checkpoint's small files say."""

import itertools
import json
import math
import re
import sys

import pytest

from checkpoints import END, edited, read_safetensors, tiny
from families import MODELS
from library import ADD_SPECIAL, PLAIN_TEXT, SKIP_SPECIAL, Refused, library, user_says
from puppets import encode, puppet
from support import BUILD, ROOT, output, real_model
from vocabularies import vocabulary

TOKEN_BYTES = 3 * 2 * 2 * 64 * 2  # layers, keys and values, heads, head size, 16 bits


@pytest.fixture
def api():
    with library() as api:
        yield api


def with_files(folder, changes=None, **files):
    """A copy of a checkpoint, in which NAME.json is replaced, or removed if it is None."""
    edited(tiny(), folder, **(changes or {}))
    for name, content in files.items():
        if content is None:
            (folder / f"{name}.json").unlink()
        else:
            (folder / f"{name}.json").write_text("\ufeff" + json.dumps(content))
    return folder


@pytest.mark.parametrize(
    "options, message",
    [
        ({"threads": -1}, "threads must be from 0 to 1024, not -1"),
        ({"device": "abacus"}, 'no device "abacus"'),
        ({"quantize_bits": 7}, "cannot quantize to 7 bits"),
        ({"max_model_len": -5}, "max_model_len must be"),
        ({"max_model_len": 2049}, "2049, but the model's own context window is 2048"),
        ({"max_num_seqs": 10**6}, "max_num_seqs must be"),
        ({"max_num_batched_tokens": -1}, "max_num_batched_tokens must be"),
        ({"page_size": 24}, "page_size must be a multiple of 16"),
        ({"memory_utilization": 90}, "memory_utilization must be from 0 to 1"),
        ({"memory_utilization": math.nan}, "memory_utilization must be"),
        ({"kv_cache_dtype": "fp4"}, "kv_cache_dtype must be auto or int8"),
        ({"kv_cache_bytes": 100}, "cannot hold a context window of 16 tokens"),
        (
            {"kv_cache_bytes": 10**5, "max_model_len": 999},
            "cannot hold a context window of 999 tokens",
        ),
        ({"tokenizer": "absent.json"}, "absent.json"),
        ({"chat_template": "absent.jinja"}, "absent.jinja"),
    ],
)
def test_bad_options_are_named(api, options, message):
    with pytest.raises(Refused, match=message):
        api.load(name=tiny(), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 1},
        {"max_num_seqs": 1000},
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 7, "max_num_seqs": 100},
        {"page_size": 48},
        {"page_size": 1024, "max_model_len": 100},
        {"kv_cache_bytes": 2**64 - 1},
        {"threads": 3},
    ],
)
def test_sizes_do_not_change_the_answer(options):
    request = {"tokens": list(range(70)), "max_tokens": 20, "seed": 1, "ignore_eos": True}
    with library(tiny()) as usual, library(tiny(), **options) as odd:
        replies = odd.together([request] * 3)
        assert [reply.tokens for reply in replies] == [usual.complete(**request).tokens] * 3


# ---- Memory


def test_the_cache_sets_the_context_unless_that_is_given():
    with library(tiny(), kv_cache_bytes=170 * TOKEN_BYTES) as api:
        assert (api.info.context, api.stats().pages_total) == (160, 10)
        assert api.info.cache_bytes == 160 * TOKEN_BYTES


def test_the_default_cache_leaves_memory_for_others(api):
    model = {"name": "shape:llama-3.1-8b", "max_num_seqs": 1}
    sizes = api.inspect(**model)
    spare = 0.9 * sizes.memory_bytes - sizes.weight_bytes - sizes.scratch_bytes
    tokens = min(131072, max(0, spare / 2 / sizes.cache_bytes_per_token))
    assert sizes.context == pytest.approx(tokens, rel=0.01, abs=512)
    share = (sizes.weight_bytes + sizes.scratch_bytes + 5e8) / sizes.memory_bytes
    if share < 1:
        tokens = 5e8 / sizes.cache_bytes_per_token
        assert 0 <= tokens - api.inspect(**model, memory_utilization=share).context < 17


def test_a_model_too_large_is_refused_with_the_figures(api):
    model = {"name": "shape:llama-3.1-8b:bf16"}
    share = 1e8 / api.inspect(**model).memory_bytes
    figures = r"out of memory: .* \(16.1 GB of weights, .* may use 100 MB.* --quantize"
    with pytest.raises(Refused, match=figures):
        api.load(**model, memory_utilization=share)
    sizes = api.inspect(**model, memory_utilization=share)
    assert sizes.context == 0 and sizes.weight_bytes > 16e9


def test_a_context_too_large_is_refused_with_the_figures(api):
    share = 1e9 / api.inspect(name="shape:qwen3-0.6b").memory_bytes
    with pytest.raises(Refused, match="GB of cache for 40000 tokens.* lower --max-model-len"):
        api.load(name="shape:qwen3-0.6b", memory_utilization=share, max_model_len=40000)


def test_experts_that_do_not_fit_run_from_their_files(api):
    model = {"name": tiny(**MODELS["qwen3_moe"]), "max_model_len": 64}
    whole = api.load(**model)
    expected = api.generate(text="Once", max_tokens=12, temperature=0).tokens
    api.unload()
    experts = 2 * 8 * 3 * 64 * 128 * 4  # layers, experts, parts, rows, columns, 32 bits
    needed = whole.weight_bytes + whole.scratch_bytes + 64 * whole.cache_bytes_per_token

    def short_of(missing):
        return model | {"memory_utilization": (needed - missing) / whole.memory_bytes}

    assert whole.mapped_expert_bytes == api.inspect(**short_of(-1e4)).mapped_expert_bytes == 0
    mapped = api.load(**short_of(experts / 2))
    assert (mapped.mapped_expert_bytes, mapped.weight_bytes) == (experts, whole.weight_bytes)
    assert api.generate(text="Once", max_tokens=12, temperature=0).tokens == expected
    api.unload()
    with pytest.raises(Refused, match="even with the experts left in their files: the model needs"):
        api.load(**short_of(experts + 1e4))


def test_tables_for_each_layer_need_no_memory(api):
    folder = tiny(**MODELS["gemma4_text"])
    table = 320 * 4 * 64 * 4  # tokens, layers, columns, 32 bits
    stored = len(read_safetensors(folder / "model.safetensors")[1])
    assert api.inspect(name=folder).weight_bytes == stored - table


@pytest.mark.slow
def test_peak_memory_is_the_weights_and_the_cache_in_use():
    with library("shape:qwen3-0.6b", tokenizer=vocabulary("qwen3")) as api:
        reply = api.generate(text="Once upon a time. " * 10, max_tokens=4)
        cache = (reply.last.prompt_tokens + 4) * api.info.cache_bytes_per_token
        assert api.stats().peak_rss_bytes < api.info.weight_bytes + cache + 150e6


def test_inspection_agrees_with_loading_and_needs_no_weights(api, tmp_path):
    loaded = vars(api.load(name=tiny())) | {"device": "", "cache_bytes": 0}
    assert vars(api.inspect(name=tiny())) == loaded
    (edited(tiny(), tmp_path) / "model.safetensors").unlink()
    assert vars(api.inspect(name=tmp_path)) == loaded


def test_running_out_of_memory_while_loading_is_an_error(api, tmp_path):
    folder, refusals = with_files(tmp_path, tokenizer_config={"eos_token": "<|im_end|>"}), 0
    for count in itertools.count():
        try:
            starved = api.load(name=folder, fail_after=count, threads=1).starved
        except Refused as refusal:
            assert "out of memory" in str(refusal)
            refusals += 1
            continue
        api.unload()
        if not starved:
            break
    assert refusals > 20


# ---- The checkpoint's settings


def test_end_tokens_come_from_every_file(tmp_path):
    with_files(
        tmp_path,
        {"eos_token_id": [3, 4]},
        generation_config={"eos_token_id": 5},
        tokenizer_config={"eos_token": {"content": "<|im_start|>"}},
        special_tokens_map={"eos_token": "<|im_end|>"},
    )
    with library(tmp_path) as api:
        assert api.defaults().ends == [3, 4, 5, END, END + 1]
        for token in api.defaults().ends:
            reply = api.complete([1], logit_bias=[[token, 100]], max_tokens=3)
            assert (reply.tokens, reply.text, reply.finish) == ([token], "", "end")


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({"temperature": None, "top_k": -1, "eos_token_id": -1}, {}),
        ({"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0.25}, "the same"),
        ({"repetition_penalty": 1.25, "top_k": 0}, "the same"),
        ({"do_sample": False, "temperature": 0.5}, {"temperature": 0, "top_k": 50}),
    ],
)
def test_sampling_defaults(settings, expected, tmp_path):
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    with library(with_files(tmp_path, generation_config=settings)) as api:
        got = {key: value for key, value in vars(api.defaults()).items() if key in neutral}
        assert got == neutral | (settings if expected == "the same" else expected)


@pytest.mark.parametrize("key, value", [("top_p", 2), ("top_k", "9"), ("eos_token_id", ["</s>"])])
def test_a_bad_default_names_its_file(api, key, value, tmp_path):
    with pytest.raises(Refused, match=f'generation_config.json: "{key}" must be'):
        api.load(name=with_files(tmp_path, generation_config={key: value}))


# ---- Text


def test_text_and_back():
    with library(puppet({"a": "b"}), text_only=True) as api:
        text = "a\0🦩<|im_end|>"
        assert api.tokenize(text=text).tokens == encode(text)
        assert api.tokenize(text=text, flags=PLAIN_TEXT).tokens == list(text.encode())
        assert api.tokenize(text="", flags=PLAIN_TEXT).tokens == []
        assert api.detokenize(tokens=encode(text)).text == text
        assert api.detokenize(tokens=encode(text), flags=SKIP_SPECIAL).text == "a\0🦩"
        assert api.detokenize(tokens=[]).text == ""
        assert api.apply_template(messages=user_says(text)).tokens.count(END) == 1
        with pytest.raises(Refused, match="token id 320, at index 1"):
            api.detokenize(tokens=[1, 320])
        with pytest.raises(Refused, match="text_only"):
            api.complete([1])
        with pytest.raises(Refused, match="text_only"):
            api.begin()


def test_there_is_exactly_one_bos(tmp_path):
    from tokenizers import Tokenizer, processors

    template = "{{ bos_token }}{{ messages[0].content }}"
    with_files(tmp_path, tokenizer_config={"bos_token": "<|im_start|>", "chat_template": template})
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", END + 1)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    expected = tokenizer.encode("Hi").ids
    with library(tmp_path) as api:
        assert api.apply_template(messages=user_says("Hi")).tokens == expected
        for text in ("Hi", "<|im_start|>Hi"):
            assert api.tokenize(text=text, flags=ADD_SPECIAL).tokens == expected
            assert api.generate(text=text, max_tokens=0).last.prompt_tokens == 3


def test_a_model_runs_on_ids_without_a_tokenizer(tmp_path):
    (with_files(tmp_path, tokenizer=None) / "tokenizer.model").touch()
    with library(tmp_path) as api:
        assert len(api.complete([1], max_tokens=3, ignore_eos=True).tokens) == 3
        for call in (lambda: api.chat("Hi"), lambda: api.complete([1], stop=["x"])):
            with pytest.raises(Refused, match="does not read tokenizer.model.* --tokenizer"):
                call()


def test_a_tokenizer_serves_without_a_family(tmp_path):
    with library(edited(tiny(), tmp_path, model_type="unheard-of"), text_only=True) as api:
        assert len(api.tokenize(text="abc").tokens) == 3
        assert api.info.vocab_size == END + 2


def test_another_tokenizer_and_template(tmp_path):
    other = puppet({"a": "b"}, template="other {{ messages[0].content }}{{ eos_token }}")
    template = tmp_path / "mine.jinja"
    template.write_text("mine{{ eos_token }}")
    for options, expected in [
        ({"tokenizer": other}, "other Hi<|im_end|>"),
        ({"tokenizer": other / "tokenizer.json"}, "<|im_start|>user\nHi"),
        ({"tokenizer": puppet({"a": "b"}, template=None)}, "<|im_start|>user\nHi"),
        ({"tokenizer": other, "chat_template": template}, "mine<|im_end|>"),
    ]:
        with library(tiny(), **options) as api:
            prompt = api.apply_template(messages=user_says("Hi"))
            assert prompt.text.startswith(expected) and prompt.tokens == encode(prompt.text)


def test_a_base_model_says_that_it_has_no_template():
    with library(puppet({"a": "b"}, template=None)) as api:
        assert not api.info.has_chat_template and api.generate(text="a").text == "b"
        with pytest.raises(Refused, match="no chat template"):
            api.chat("Hi")


# ---- The shared library


def test_the_shared_library_exports_the_header_and_nothing_else():
    declared = re.findall(r"^INGLE_API .*?(\w+)\(", (ROOT / "include/ingle.h").read_text(), re.M)
    on_mac = sys.platform == "darwin"
    options = ["-g", BUILD / "libingle.dylib"] if on_mac else ["-D", BUILD / "libingle.so"]
    listing = output("nm", "--defined-only", *options)
    names = {line.split()[-1].removeprefix("_" * on_mac) for line in listing.splitlines()}
    assert len(declared) > 30 and names == set(declared)


@pytest.mark.slow
def test_the_example_answers():
    question = "What is the capital of France?"
    assert "Paris" in output(BUILD / "example_chat", real_model(), question)
