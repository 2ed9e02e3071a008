"""The WebAssembly build on the CPU: its kernels, its answers, and requests."""

import json
import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import jsonschema
import pytest

import chromium
from browser_support import GREEDY, QUESTION, native_answer, real_folder
from checkpoints import edited, mlx_copy, read_safetensors, tiny, write_safetensors
from families import DENSE, TEXT
from library import library, user_says
from static_site import Engine, Refused
from support import ROOT

UNIT_TESTS = """async (name) => {
  const work = `onmessage = async ({ data: [origin, name] }) => {
    const { Instance } = await import(origin + "/site/engine/instance.js");
    const instance = await Instance.open(origin + "/test_cpu_" + name + ".wasm");
    try { postMessage(instance.exports.run_tests()); }
    catch (error) { postMessage(instance.wasi.printed + error); }
  }`;
  const worker = new Worker(URL.createObjectURL(new Blob([work])));
  worker.postMessage([location.origin, name]);
  return new Promise((resolve) => (worker.onmessage = ({ data }) => resolve(data)));
}"""
FAMILIES = ["gemma4_text", "glm4_moe_lite", "gpt_oss", "llama4_text", "qwen3_next"]
MODELS = {name: DENSE[name] for name in ["llama-tied-f16", "llama-odd", "qwen3-bf16-sharded"]}
MODELS |= {name: {"family": name} | TEXT[name] for name in FAMILIES}


@pytest.mark.parametrize("name", ["attention", "matmul", "mixers", "sample"])
def test_the_kernels_pass_their_unit_tests(engine, name):
    source = (ROOT / f"tests/unit/test_cpu_{name}.c").read_text()
    assert engine.run(UNIT_TESTS, name) == source.count("cmocka_unit_test(")


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_gives_the_native_tokens(engine, name):
    folder = tiny(**MODELS[name])
    assert engine.load(folder)["device"] == "cpu (simd128, 1 thread)"
    assert not engine.run("() => crossOriginIsolated")
    answer, expected = engine.chat(QUESTION, **GREEDY), native_answer(folder)
    assert (answer["tokens"], answer["text"]) == (expected.tokens, expected.text)


def test_quantized_weights_give_the_native_tokens(engine):
    """Inputs are rounded to 8 bits, so only kernels that fuse no multiply-add round them alike."""
    for folder in mlx_copy(tiny()), mlx_copy(tiny(), group=32, mode="mxfp4"):
        engine.load(folder)
        expected = native_answer(folder, device="cpu:plain")
        assert engine.chat(QUESTION, **GREEDY)["tokens"] == expected.tokens
    assert engine.load(tiny(), quantize="8")["format"] == "8-bit affine, groups of 64"
    expected = native_answer(tiny(), device="cpu:plain", quantize_bits=8)
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == expected.tokens


def test_tensors_may_lie_beyond_four_gigabytes(engine, tmp_path):
    folder, gap = edited(tiny(), tmp_path / "far"), 5 << 30
    header, data = read_safetensors(folder / "model.safetensors")
    for entry in header.values():
        entry["data_offsets"] = [offset + gap for offset in entry["data_offsets"]]
    header["unused"] = {"dtype": "U8", "shape": [gap], "data_offsets": [0, gap]}
    write_safetensors(folder / "model.safetensors", header, b"")
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(gap, 2)  # a hole
        file.write(data)
    engine.load(folder)
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == native_answer(tiny()).tokens


def test_the_real_model_answers(engine):
    question = "What is the capital of France?"
    engine.load(real_folder())
    answer = engine.chat(question, temperature=0, maxTokens=16)
    assert "Paris" in answer["text"]
    assert answer["tokens"] == native_answer(real_folder(), question, len(answer["tokens"])).tokens
    assert engine.chat(question, maxTokens=1)["cachedTokens"] >= 32
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    jsonschema.validate(json.loads(engine.chat(question, jsonSchema=schema)["text"]), schema)


def test_sampling_follows_the_seed_as_it_does_natively(engine):
    engine.load(tiny())
    settings = {"temperature": 1.5, "seed": 7}
    answer = engine.chat(QUESTION, topK=20, repetitionPenalty=1.5, **GREEDY | settings)
    with library(tiny(), device="cpu") as api:
        settings |= {"top_k": 20, "repetition_penalty": 1.5, "ignore_eos": True}
        expected = api.generate(messages=user_says(QUESTION), max_tokens=12, **settings)
    assert answer["tokens"] == expected.tokens != native_answer(tiny()).tokens


def test_requests_stop_and_take_turns(engine):
    engine.load(tiny())
    stopped, queued, after = engine.run(
        """async ([question, greedy]) => {
          const stopper = new AbortController();
          const endless = { ignoreEos: true, signal: stopper.signal };
          for await (const event of model.generate("a", { ignoreEos: true })) break;
          const first = model.generate("a", endless);
          await first.next();
          const later = [model.generate("b", endless), model.chat([question], greedy)].map(collect);
          stopper.abort();
          return Promise.all([collect(first), ...later]);
        }""",
        [{"role": "user", "content": QUESTION}, GREEDY],
    )
    assert stopped["reason"] == queued["reason"] == "cancelled"
    assert queued["tokens"] == []
    assert after["tokens"] == native_answer(tiny()).tokens
    with pytest.raises(Refused, match="cancelled: the model has been closed"):
        engine.run("() => Promise.all([collect(model.generate('a')), model.close()])")


def test_a_bad_request_leaves_the_model_usable(engine, tmp_path):
    folder = edited(tiny(), tmp_path / "strict")
    (folder / "chat_template.jinja").write_text(
        "{% macro deeper() %}{{ deeper() }}{% endmacro %}{% set text = messages[0].content %}"
        "{% if text == 'deep' %}{{ deeper() }}{% endif %}"
        "{% if text == 'no' %}{{ raise_exception('not that') }}{% endif %}{{ text }}"
    )
    engine.load(folder, context=128)
    for question, options, message in [
        ("no", {}, "template: .*not that"),
        *[("deep", {}, "limit: .*levels of depth")] * 40,  # the stack must be given back each time
        ("x" * 200, {}, "context: .*200 tokens exceed the context window of 128"),
        ("x", {"temperature": -1}, "argument: .*temperature"),
        ("x", {"temperature": "hot"}, "argument: temperature must be a number"),
        ("x", {"max_tokens": 1}, 'argument: there is no option "max_tokens"'),
        ("x", {"stop": ["x"] * 65}, "64"),
    ]:
        with pytest.raises(Refused, match=message):
            engine.chat(question, **options)
    assert engine.chat(QUESTION, **GREEDY)["tokens"] == native_answer(folder).tokens


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("model.safetensors", b"GGUF" + bytes(2000), "unsupported: bad/model.safetensors: .*GGUF"),
        ("model.safetensors", b"version https://git-lfs", "format: .*Git LFS pointer"),
        ("model.safetensors", b"", "format: .*ends within its header"),
        ("config.json", b"{", re.escape("format: bad/config.json")),
    ],
    ids=["gguf", "pointer", "empty", "config"],
)
def test_a_bad_file_is_named(engine, tmp_path, name, content, message):
    folder = edited(tiny(), tmp_path / "bad")
    (folder / name).write_bytes(content)
    with pytest.raises(Refused, match=message):
        engine.load(folder)


def test_a_file_that_goes_away_is_named(engine, tmp_path):
    folder = edited(tiny(), tmp_path / "fleeting")
    engine.load(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(Refused, match="io: .*cannot read model.safetensors"):
        engine.chat(QUESTION)


def test_a_template_is_told_the_local_time(browser, address, tmp_path):
    folder = edited(tiny(), tmp_path / "m")
    (folder / "chat_template.jinja").write_text("{{ raise_exception(strftime_now('%H:%M')) }}")
    zone = ZoneInfo("Asia/Kathmandu")
    with chromium.profile(browser, timezone_id=zone.key) as profile:
        engine = Engine(profile.new_page(), address)
        engine.load(folder)
        before = datetime.now(zone).replace(second=0, microsecond=0)
        with pytest.raises(Refused) as refusal:
            engine.chat("Hi")
    times = [f"{before + timedelta(minutes=late):%H:%M}" for late in range(10)]
    assert any(time in str(refusal.value) for time in times)
