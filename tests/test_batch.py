"""`ingle batch`: its lines, its output, and going on after it has been stopped."""

import json
import os
import resource
import shutil
import subprocess

import pytest

from puppets import CHATML, asked, puppet
from serving import serve, until, user
from support import INGLE, attempt
from terminal import Terminal

CALL = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
REPLIES = {
    asked(): "Fine.",
    asked("Paris"): "France.",
    asked("東京🦩"): "Japan.",
    asked("sing"): "la " * 20,
    asked("number"): "12",
    asked("call"): CALL,
    asked("ponder", thinking=False): "At once.",
    "terse<|im_end|>\n<|im_start|>user\n" + asked("x"): "Ok.",
    "Once": " upon a time",
}
TEMPLATE = "{% if tools %}{{ tools | tojson }} Use <tool_call>.{% endif %}" + CHATML
ENDLESS = {"prompt": "sing", "max_tokens": 90_000}


@pytest.fixture(scope="module")
def model():
    return puppet(REPLIES, TEMPLATE, context=100_000)


def lines_of(requests):
    return "".join(json.dumps(it, ensure_ascii=False) + "\n" for it in requests)


class Batch:
    def __init__(self, model, folder):
        self.model, self.input, self.output = model, folder / "in.jsonl", folder / "out.jsonl"

    def write(self, requests):
        data = requests if isinstance(requests, bytes) else lines_of(requests).encode()
        self.input.write_bytes(data)

    def command(self, *flags):
        named = ["-m", self.model] if self.model else []
        words = [INGLE, "batch", self.input, "-o", self.output, *named, "-t", 1, *flags]
        return [str(word) for word in words]

    def attempt(self, *flags):
        return attempt(*self.command(*flags))

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def run(self, requests, *flags):
        if requests is not None:
            self.write(requests)
        self.done = self.attempt(*flags)
        assert (self.done.returncode, self.done.stdout) == (0, b""), self.done.stderr
        return self.results()

    def refusal(self, *flags):
        before = self.output.read_bytes() if self.output.exists() else None
        done = self.attempt(*flags)
        assert done.returncode in (1, 2)
        assert before == (self.output.read_bytes() if self.output.exists() else None)
        return done.stderr


@pytest.fixture
def batch(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return Batch(model, tmp_path)


def text_of(result):
    assert result["error"] is None and result["response"]["status_code"] == 200, result
    choice = result["response"]["body"]["choices"][0]
    return choice["message"]["content"] if "message" in choice else choice["text"]


def summary(results):
    return [
        (it["custom_id"], it["error"]["code"] if it["error"] else text_of(it)) for it in results
    ]


def steady(value):
    """Without what differs from one reply to the next."""
    passing = {"id", "call_id", "created", "created_at", "completed_at", "timings", "store"}
    if isinstance(value, dict):
        return {k: steady(it) for k, it in value.items() if k not in passing and "cached" not in k}
    return [steady(it) for it in value] if isinstance(value, list) else value


def test_openais_lines_get_the_servers_replies(batch, model):
    tool = {"name": "ping", "parameters": {"type": "object", "properties": {}}}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 13}}}
    calling = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"}
    requests = [
        ("/v1/chat/completions", {"messages": user("Paris"), "n": 2, "logprobs": True}),
        ("/v1/chat/completions", {"messages": user("call"), "max_tokens": 80, **calling}),
        (
            "/v1/chat/completions",
            {"messages": user("number"), "max_tokens": 9, "response_format": form},
        ),
        ("/v1/completions", {"prompt": ["Once", "Once"], "echo": True}),
        ("/v1/embeddings", {"input": ["a", "b"], "dimensions": 8}),
        ("/v1/responses", {"input": "Paris"}),
        ("/v1/chat/completions", {"messages": user("hi"), "top_p": 2}),
    ]
    results = batch.run(
        [
            {"custom_id": f"n{n}", "method": "POST", "url": url, "body": body}
            for n, (url, body) in enumerate(requests)
        ],
        *("--temperature", 0),
    )
    assert [it["custom_id"] for it in results] == [f"n{n}" for n in range(len(requests))]
    assert [it["response"]["status_code"] for it in results] == [200] * 6 + [400]
    assert results[1]["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"
    assert json.loads(text_of(results[2])) == 13
    with serve(model, "--temperature", 0, "-t", 1) as server:
        for (url, body), result in zip(requests[:6], results, strict=False):
            assert steady(result["response"]["body"]) == steady(server.post(url, **body))


def test_plain_lines(batch):
    results = batch.run(
        [
            "Paris",
            {"prompt": "Paris", "id": 7, "url": "https://example.org/source", "label": "x"},
            user("Paris"),
            {"messages": user("sing"), "max_tokens": 5, "custom_id": "é\n", "stream": True},
            {"url": "/completions/", "method": "post", "body": {"prompt": "Once"}},
            {"prompt": "x", "system": "Be terse"},
            {"prompt": user("Paris")},
        ]
    )
    assert summary(results) == [
        ("request-1", "France."),
        (7, "France."),
        ("request-3", "France."),
        ("é\n", "la la"),
        ("request-5", " upon a time"),
        ("request-6", "Ok."),
        ("request-7", "France."),
    ]


@pytest.mark.parametrize(
    "flags, line, answer",
    [
        (["--raw"], "Once", " upon a time"),
        (["--no-think"], "ponder", "At once."),
        (["--no-think"], {"prompt": "ponder", "chat_template_kwargs": {"a": 1}}, "At once."),
        (["--no-think"], {"prompt": "ponder", "enable_thinking": True}, "Fine."),
        (["--system", "Be terse"], "x", "Ok."),
        (["--json-schema", '{"const": 13}', "-n", 9], "number", "13"),
        (["--max-tokens", 2], "sing", "la"),
    ],
)
def test_flags_speak_where_a_line_does_not(batch, flags, line, answer):
    assert text_of(batch.run([line], *flags)[0]).strip() == answer.strip()


def test_plain_text_through_pipes(batch):
    text = 'Paris\n\n"To be" is by whom?\n[1] Why?\n"Quoted"\n'
    done = attempt(INGLE, "batch", "-", "-o", "-", "-m", batch.model, stdin=text)
    results = sorted(summary(map(json.loads, done.stdout.splitlines())))
    assert results == [("request-1", "France."), *((f"request-{n}", "Fine.") for n in (2, 3, 4))]


def test_a_bad_line_gets_an_error_and_the_rest_go_on(batch):
    bad = [
        (b"{oops", "invalid_json"),
        (b"not json", "invalid_json"),
        (b'"a","n":2', "invalid_json"),
        (b'"caf\xe9"', "invalid_line"),
        (b'{"custom_id": "a"}', "missing_required_parameter"),
        (b'{"url": "/v1/images", "body": {}}', "invalid_url"),
        (b'{"url": "/v1/completions", "method": "GET", "body": {}}', "invalid_value"),
        (b'{"messages": 3}', "invalid_value"),
        (b'"%s"' % (b"x" * 300), "context_length_exceeded"),
    ]
    data = b"\n".join([b'"Paris"', b"", *(line for line, _ in bad), b'"hi"'])
    results = batch.run(data, "--max-model-len", 256)
    assert [it for _, it in summary(results)] == ["France.", *(code for _, code in bad), "Fine."]
    assert results[1]["error"]["message"].startswith("line 3: ")
    assert "2 answered and 9 failed" in batch.done.stderr
    # Only what has been mended is run again: by an edit, and by a larger context window.
    again = batch.run(data.replace(b"{oops", b'"Paris"'))
    assert (again[0], again[-1]) == (results[0], results[-1]) and len(again) == len(results)
    assert (text_of(again[1]), text_of(again[-2])) == ("France.", "Fine.")


SAVED = {
    "bom": lambda text: b"\xef\xbb\xbf" + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "empty-lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no-newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(batch, way):
    note = "\u0a05\u0100\u0a05\u010a " * 900  # which in UTF-16 has the bytes of newlines
    requests = ["東京🦩", {"note": note, "prompt": "Paris"}]
    results = batch.run(SAVED[way](lines_of(requests)))
    assert summary(results) == [("request-1", "Japan."), ("request-2", "France.")]
    assert batch.run(requests) == results


@pytest.mark.parametrize(
    "data, complaint",
    [
        (b'[\n{"prompt": "a"}\n]', "jq -c '.[]'"),
        (b'[{"prompt": "a"}, {"prompt": "b"}]', "jq -c '.[]'"),
        (b"\x1f\x8b\x08\x00\x00", "is not text"),
        (b"\n", "is empty"),
    ],
)
def test_a_file_of_another_kind_is_refused(batch, data, complaint):
    batch.write(data)
    assert complaint in batch.refusal()


def test_a_table_is_not_taken_for_prompts(batch):
    batch.input = batch.input.with_suffix(".CSV")
    batch.write(b"id,prompt\n1,Paris\n")
    assert "is a table" in batch.refusal()


def test_without_a_flag_the_lines_name_the_model(batch, model):
    batch.model = None
    batch.write([{"prompt": "a", "model": "gpt-4o"}])
    assert "give --model" in batch.refusal()
    batch.write([{"prompt": "a", "model": str(model)}, {"prompt": "a", "model": "other"}])
    assert "line 2 names the model other" in batch.refusal()
    assert text_of(batch.run([{"prompt": "Paris", "model": str(model)}])[0]) == "France."


def test_prefixes_are_shared(batch):
    flags = ["--system", "s" * 200, "--page-size", 16, "--max-num-seqs", 4]
    results = batch.run([f"{n}" for n in range(40)], *flags)
    cached = [it["response"]["body"]["usage"]["prompt_tokens_details"] for it in results]
    assert sum(it["cached_tokens"] >= 192 for it in cached) >= 36


def test_a_killed_run_goes_on_and_two_runs_do_not_mix(batch):
    """The first line takes minutes, and the others do not wait for it."""
    twins = [{"custom_id": "same", "prompt": "Paris"}, {"custom_id": "same", "prompt": "hi"}]
    requests = [ENDLESS, *twins, *["Paris"] * 5]
    batch.write(requests)
    with subprocess.Popen(batch.command(), stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: batch.output.exists() and batch.output.read_bytes().count(b"\n") == 7)
            assert "another `ingle batch` is writing" in batch.refusal()
        finally:
            process.kill()
    earlier = batch.results()
    results = batch.run([ENDLESS | {"max_tokens": 2}, *requests[1:], "hi"])
    assert [text_of(it) for it in results] == ["la", "France.", "Fine.", *["France."] * 5, "Fine."]
    assert all(it in results for it in earlier)  # with the same random ids, so not run again
    assert "repeated 1 time, first on line 3" in batch.done.stderr
    assert sorted(os.listdir(batch.input.parent)) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("cut", ["in-id", "after-a-brace", "at-newline", "nuls"])
def test_a_cut_last_line(batch, cut):
    first = batch.run(["Paris", "hi"])
    whole, last = batch.output.read_bytes().splitlines(keepends=True)
    rest = {"in-id": last[:9], "after-a-brace": last[: last.rindex(b'},"error"') + 1]}
    rest |= {"at-newline": last[:-1], "nuls": last[:60] + bytes(99)}
    batch.output.write_bytes(whole + rest[cut])
    results = batch.run(["Paris", "hi", "Paris"])
    assert [text_of(it) for it in results] == ["France.", "Fine.", "France."]
    assert results[0] == first[0] and (results[1] == first[1]) == (cut == "at-newline")


def test_a_full_disk_stops_the_run_and_loses_nothing(batch):
    batch.write(["Paris"] * 12)
    done = subprocess.run(
        batch.command(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 1 and "cannot write" in done.stderr and "goes on" in done.stderr
    earlier, results = batch.results(), batch.run(None)
    assert 0 < len(earlier) < 12 and all(it in results for it in earlier)
    assert summary(results) == [(f"request-{n + 1}", "France.") for n in range(12)]


def test_another_input_model_or_setting_is_noticed(batch, model, tmp_path):
    results = batch.run(["Paris", "hi"])
    assert "other settings" in batch.refusal("--temperature", 0.5)
    batch.write(["Paris", "ho"])
    assert "line 2 of" in batch.refusal()
    batch.write(["Paris"])
    assert "beyond the input's end" in batch.refusal()
    batch.model = shutil.copytree(model, tmp_path / "moved")
    assert batch.run(["Paris", "hi"], "--max-num-seqs", 2) == results
    with open(batch.model / "model.safetensors", "r+b") as weights:
        weights.seek(100_000)
        weights.write(b"\x01")
    assert "another model" in batch.refusal()


@pytest.mark.slow
def test_a_change_to_a_later_part_of_a_gguf_is_noticed(batch, tmp_path):
    import ggufs

    first = ggufs.model("qwen3", "--split-max-tensors", "20")
    batch.model, *_, last = sorted(shutil.copytree(first.parent, tmp_path / "set").iterdir())
    batch.run(["hi"], "-n", 1)
    data = bytearray(last.read_bytes())
    data[-64] ^= 1
    last.write_bytes(data)
    assert "another model" in batch.refusal("-n", 1)


@pytest.mark.parametrize("data", [b"notes\n", b"no newline", b'{"id":"batch_req_abc"}\n', b"\0\0"])
def test_an_unrelated_output_is_left_alone(batch, data):
    batch.write(["hi"])
    batch.output.write_bytes(data)
    assert "did not write it" in batch.refusal()
    batch.output = batch.input
    assert "did not write it" in batch.refusal()


def test_an_output_that_was_edited_or_is_newer_is_refused(batch):
    batch.run(["hi"])
    line = batch.output.read_bytes()
    for data, complaint in [
        (line + b"notes\n", "line 2 of"),
        (line + line, "line 2 of"),
        (line.replace(b"_v1_", b"_v2_"), "later version"),
    ]:
        batch.output.write_bytes(data)
        assert complaint in batch.refusal()


def test_a_terminal_shows_progress_and_ctrl_c_stops(batch):
    batch.write([ENDLESS, "hi", "hi", "hi"])
    with Terminal(*batch.command()[1:]) as terminal:
        terminal.expect(" 75% ############---- 3 of 4")
        terminal.interrupt()
        code, shown = terminal.finish()
    assert code == 130 and "Stopped with 3 of 4 done" in shown and len(batch.results()) == 3
