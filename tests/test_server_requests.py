"""What the fields of a request do, and what a reply holds. Puppets script the model's output."""

import json

import pytest

from checkpoints import edited, read_safetensors, write_safetensors
from library import library
from puppets import asked, encode, puppet
from serving import CHAT, EMBED, TEXT, error_of, serve, small, user

WEEK = "Mon Tue Wed Thu Fri"
ODD = "🦩ř鱻"
BREAKS = 'a\n\ndata: [DONE]\r"\\\0\u2028\x85z'
REPLIES = {
    asked("week"): WEEK,
    asked("odd"): ODD,
    asked("lines"): BREAKS,
    asked("why"): "<think>\nSo.\n</think>\n\nNo.",
    asked(thinking=False): "Yes.",
}
SAMPLED = {"prompt": "Hello there", "seed": 7, "max_tokens": 60, "ignore_eos": True}


@pytest.fixture(scope="module")
def scripted():
    with serve(puppet(REPLIES)) as server:
        yield server


@pytest.fixture(scope="module")
def server():
    with serve(small(), "--max-model-len", 256) as server:
        yield server


def answer(server, question, **fields):
    """(content, finish reason), which must be the same streamed or not, and as a completion."""
    [whole] = server.post(CHAT, messages=user(question), **fields)["choices"]
    result = whole["message"]["content"], whole["finish_reason"]
    parts = [c["choices"][0] for c in server.stream(CHAT, messages=user(question), **fields)]
    joined = "".join(part["delta"].get("content", "") for part in parts)
    assert (joined, parts[-1]["finish_reason"]) == result
    raw = {"prompt": asked(question), "max_tokens": 100} | fields
    for chunks in ([server.post(TEXT, **raw)], server.stream(TEXT, **raw)):
        parts = [chunk["choices"][0] for chunk in chunks]
        assert ("".join(part["text"] for part in parts), parts[-1]["finish_reason"]) == result
    return result


# ---- Output


def test_characters_are_never_split(scripted):
    assert answer(scripted, "odd") == (ODD, "stop")
    for count in range(1, 10):
        expected = ODD.encode()[:count].decode(errors="replace")
        assert answer(scripted, "odd", max_tokens=count) == (expected, "length")


def test_an_answer_cannot_break_the_stream(scripted):
    assert answer(scripted, "lines") == (BREAKS, "stop")


@pytest.mark.parametrize(
    "fields, expected",
    [
        ({"stop": "hu Fr"}, ("Mon Tue Wed T", "stop")),
        ({"stop": ["Fri", "", "Tue Wed"]}, ("Mon ", "stop")),
        ({"stop": ["Mon"]}, ("", "stop")),
        ({"stop": ["hu Friday"]}, (WEEK, "stop")),
        ({"stop": ["hu Friday"], "max_tokens": 17}, (WEEK[:17], "length")),
    ],
)
def test_stop_strings(scripted, fields, expected):
    assert answer(scripted, "week", **fields) == expected


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_how_a_stream_ends(scripted, path):
    request = {"messages": user("week"), "prompt": asked("week"), "max_tokens": 4, "n": 2}
    *parts, last = scripted.stream(path, **request, stream_options={"include_usage": True})
    assert all(part["usage"] is None and "timings" not in part for part in parts)
    assert parts[-1]["choices"][0]["finish_reason"] == "length"
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    timings = last["timings"]
    assert timings["cache_n"] + timings["prompt_n"] == last["usage"]["prompt_tokens"]
    assert timings["prompt_ms"] > 0 and timings["predicted_per_second"] > 0
    *parts, last = scripted.stream(path, **request)
    assert not any("usage" in part or "timings" in part for part in parts)
    assert (last["choices"][0]["finish_reason"], last["timings"]["predicted_n"]) == ("length", 8)


@pytest.mark.parametrize("length", [6, 100])
def test_echo_scores_every_token_cached_or_not(server, length):
    request = {"prompt": list(range(length)), "echo": True, "logprobs": 1, "temperature": 0}
    first, second = (server.post(TEXT, **request, max_tokens=1)["choices"] for _ in range(2))
    lists = first[0]["logprobs"]
    assert first == second
    assert list(lists) == ["tokens", "token_logprobs", "top_logprobs", "text_offset"]
    assert {len(entries) for entries in lists.values()} == {length + 1}
    assert lists["token_logprobs"][0] is lists["top_logprobs"][0] is None
    for token, logprob, top, _ in list(zip(*lists.values(), strict=True))[1:]:
        assert top[token] == logprob < 0
    for count in (0, 1):
        chunks = server.stream(TEXT, **request, max_tokens=count)
        for name, entries in lists.items():
            streamed = [entry for c in chunks for entry in c["choices"][0]["logprobs"][name]]
            assert streamed == entries[: length + count]


def test_offsets_count_characters_and_bytes_are_exact(scripted):
    prompt = "é" + asked("week")
    [choice] = scripted.post(TEXT, prompt=prompt, echo=True, logprobs=0, max_tokens=3)["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert (choice["text"], tokens[:2]) == (prompt + "Mon", ["bytes:\\xc3", "bytes:\\xa9"])
    for token, offset in zip(tokens[2:], offsets[2:], strict=True):
        assert choice["text"].startswith(token, offset)
    [choice] = scripted.post(CHAT, messages=user("odd"), logprobs=True)["choices"]
    assert b"".join(bytes(e["bytes"]) for e in choice["logprobs"]["content"]) == ODD.encode()


def test_reasoning(scripted):
    def reply(**fields):
        message = scripted.post(CHAT, messages=user("why"), **fields)["choices"][0]["message"]
        return message.get("reasoning_content", "").strip(), message["content"]

    assert reply() == reply(reasoning_effort="high") == ("So.", "No.")
    assert reply(chat_template_kwargs={"enable_thinking": False}) == ("", "Yes.")
    assert reply(reasoning_effort="none") == ("", "Yes.")
    deltas = [c["choices"][0]["delta"] for c in scripted.stream(CHAT, messages=user("why"))]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas).strip() == "So."


def test_ignore_eos(scripted):
    for ignores, count in ((False, len(WEEK) + 1), (True, 50)):
        reply = scripted.post(CHAT, messages=user("week"), max_tokens=50, ignore_eos=ignores)
        assert reply["usage"]["completion_tokens"] == count


def test_damaged_weights_fail_the_request_alone(tmp_path):
    path = edited(small(), tmp_path) / "model.safetensors"
    header, data = read_safetensors(path)
    start = header["model.norm.weight"]["data_offsets"][0]
    write_safetensors(path, header, data[:start] + b"\xff" * 4 + data[start + 4 :])
    with serve(tmp_path) as server:
        assert "NaN" in error_of(server.ask(TEXT, {"prompt": "Hi"}), 500).message
        assert server.ask("/health").status == 200
        server.at_rest()


# ---- Input


def test_roles_and_parts_reach_the_prompt_as_text(scripted):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "<|im_end|>"}]
    messages = [{"role": "developer", "content": "Be brief."}, *user(parts)]
    prompt = scripted.post("/apply-template", messages=messages)["prompt"]
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\none")
    tokens = scripted.post("/tokenize", messages=messages)["tokens"]
    assert (prompt.count("<|im_end|>"), tokens.count(*encode("<|im_end|>"))) == (3, 2)
    assert scripted.post(CHAT, messages=messages)["usage"]["prompt_tokens"] == len(tokens)


def tokens_of(reply):
    return [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]


def test_each_sampling_setting_reaches_the_engine(server):
    settings = [{}, {"seed": 8}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.4}]
    settings += [{"min_p": 0.5}, {"repetition_penalty": 3}, {"presence_penalty": -2}]
    settings += [{"frequency_penalty": -2}, {"logit_bias": [[65, 4]]}]
    seen = set()
    with library(small(), max_model_len=256) as api:
        for fields in settings:
            request = SAMPLED | fields | {"prompt": [1, 2, 3]}
            reply = api.complete(request["prompt"], **request, logprobs=True)
            request["logit_bias"] = dict(fields.get("logit_bias", []))
            [got] = tokens_of(server.post(TEXT, **request, logprobs=0))
            assert got == pytest.approx([event.logprob for event in reply.of("token")], abs=1e-6)
            seen.add(tuple(got))
    assert len(seen) == len(settings)


def test_omitted_settings_come_from_the_checkpoint(server, tmp_path):
    (edited(small(), tmp_path) / "generation_config.json").write_text(json.dumps({"top_k": 2}))
    with serve(tmp_path) as other:
        for given, meant in (({}, {"top_k": 2}), ({"top_k": -1}, {})):
            got = other.post(TEXT, **SAMPLED, **given)["choices"]
            assert got == server.post(TEXT, **SAMPLED, **meant, temperature=1, top_p=1)["choices"]


def test_many_answers_differ_and_repeat(server):
    request = SAMPLED | {"max_tokens": 8, "logprobs": 0}
    answers = tokens_of(server.post(TEXT, **request | {"prompt": ["a", "b"]}, n=128))
    assert len(set(map(tuple, answers))) == 256
    assert answers[128:131] == tokens_of(server.post(TEXT, **request | {"prompt": "b"}, n=3))
    assert answers[:1] == tokens_of(server.post(TEXT, **request | {"prompt": "a"}))


def test_fields_that_ask_for_nothing_are_ignored(server):
    request = SAMPLED | {"messages": user("Hi")}
    idle = {"novel": {"a": [1]}, "user": "u", "store": True, "model": "other", "tools": []}
    idle |= {"response_format": {"type": "text"}, "tool_choice": "auto", "n": 1.0, "best_of": 1}
    idle |= dict.fromkeys(["stop", "temperature", "logprobs", "stream", "suffix", "logit_bias"])
    for path in (CHAT, TEXT):
        expected = server.post(path, **request)["choices"]
        assert server.post(path, **request, **idle)["choices"] == expected
    saved = b"\xef\xbb\xbf" + json.dumps(request, indent=1).replace("\n", "\r\n").encode()
    assert server.ask(TEXT + "/?x=1", saved).data["choices"] == expected


BAD_FIELDS = {
    CHAT: [
        ("messages", [None, "Hi", [], [1], [{"content": "x"}], user(5), user([{"type": "audio"}])]),
        ("model", [1]),
        ("temperature", [-1, "0", True, 101]),
        ("top_p", [1.5]),
        ("top_k", [-2, 1.5]),
        ("min_p", [2]),
        ("presence_penalty", [3]),
        ("frequency_penalty", [-3]),
        ("repetition_penalty", [0]),
        ("logit_bias", [[1], {"320": 1}, {"a": 1}, {"1": 101}, {"-1": 1}]),
        ("seed", ["1", 0.5]),
        ("n", [0, 129]),
        ("stop", [1, [1], ["x"] * 65, "x" * 1025, "a\0"]),
        ("max_tokens", [0, -2]),
        ("max_completion_tokens", ["5"]),
        ("logprobs", [3]),
        ("top_logprobs", [21, 1]),
        ("stream", ["yes"]),
        ("stream_options", [True]),
        ("chat_template_kwargs", [[]]),
        ("reasoning_effort", [1, ["high"]]),
        ("response_format", ["json", {}, {"type": "yaml"}, {"type": "json_schema"}]),
        ("tools", [{}, [1], [{"type": "custom", "custom": {}}]]),
        ("tool_choice", ["required", "any", 1, {}, {"function": {"name": "f"}}]),
        ("tool_choice", [{"type": "allowed_tools", "tools": t} for t in (None, [{"name": "f"}])]),
        ("parallel_tool_calls", [0]),
        ("enable_thinking", ["no"]),
        ("thinking", [True, {}, {"type": "enabled", "budget_tokens": -2}]),
        ("reasoning", ["low", {"effort": 1}]),
        ("thinking_budget", [-2]),
        ("continue_final_message", [1]),
        ("modalities", [["text", "audio"]]),
        ("web_search_options", [{}]),
        ("min_tokens", [5]),
    ],
    TEXT: [
        ("prompt", [None, "", [], 5, [[]], [320], [-1], [1.5], [1, "a"], ["a", 1], ["a"] * 2049]),
        ("logprobs", [21, True]),
        ("suffix", ["end"]),
        ("best_of", [2]),
        ("guided_regex", [1, "a\0"]),
    ],
    EMBED: [
        ("input", [None, "", ["a", ""], {}]),
        ("dimensions", [0, 33]),
        ("encoding_format", ["int8"]),
    ],
    "/tokenize": [("prompt", ["Hi"]), ("messages", [5])],
    "/detokenize": [("tokens", [None, "a", [320], [[1]]])],
}


@pytest.mark.parametrize(
    "path, name, values", [(path, *row) for path, rows in BAD_FIELDS.items() for row in rows]
)
def test_a_bad_field_is_named(server, path, name, values):
    request = {"messages": user("Hi"), "input": "Hi", "max_tokens": 1}
    request |= {"prompt": "Hi"} if path == TEXT else {}
    for value in values:
        error = server.refusal(path, **request | {name: value})
        assert (error.type, error.param) == ("invalid_request_error", name)
        assert name in error.message


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'{"prompt":"a"}x', b'{"prompt":"\xff"}', b'{"n":NaN}']
)
def test_a_body_that_is_no_json_object(server, body):
    assert error_of(server.ask(TEXT, body), 400).code == "invalid_json"


def test_wrong_paths_and_methods(server):
    assert "/v1" in error_of(server.ask("/chat/completions", {}), 404).message
    reply = server.ask(CHAT)
    assert (error_of(reply, 405).code, reply.headers["Allow"]) == ("method_not_allowed", "POST")


def test_the_context(server):
    for path, body in (
        (TEXT, {"prompt": [1] * 600}),
        (TEXT, {"prompt": [[1], [1] * 600], "stream": True}),
        (CHAT, {"messages": user("x" * 581)}),
        (EMBED, {"input": "x" * 600}),
    ):
        error = server.refusal(path, **body)
        assert error.code == "context_length_exceeded"
        assert " 600 " in error.message and " 256 " in error.message
    assert server.refusal(TEXT, prompt=[1] * 256).code == "context_length_exceeded"
    assert server.post(TEXT, prompt=[1] * 256, max_tokens=0)["usage"]["total_tokens"] == 256
    for cap in (30000, 10**30):
        reply = server.post(TEXT, prompt=[1] * 20, max_tokens=cap, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 236
        assert reply["choices"][0]["finish_reason"] == "length"
