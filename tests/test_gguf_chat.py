"""Templates, end tokens and defaults from GGUF files, and from the layers of Ollama's models."""

import hashlib
import json
import re

import pytest

from conversations import OWN, call, calling, field, result, tool, turn
from rendering import make_folder, request
from support import converse
from vocabularies import NORMAL, byte_metadata, llama_cpp_source, write_metadata

ECHO = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
SYSTEM, QUESTION = turn("system", "Be brief."), turn("user", "Is it warm?")
ANSWER, AGAIN = turn("assistant", "Yes."), turn("user", "And tomorrow?")


def model(folder, controls="", markers="", **more):
    """Its first two control tokens are BOS and EOS."""
    roles = {"bos_token_id": 256, "eos_token_id": 257}
    metadata = byte_metadata(["<s>", "</s>", *controls.split()], markers.split(), **roles)
    return write_metadata(folder / "model.gguf", metadata | more)


def with_template(folder, source=ECHO, *arguments, **more):
    return model(folder, *arguments, **{"tokenizer.chat_template": source} | more)


def in_ollama(path, renderer=None, **layers):
    """The manifest of a model of these layers, in a store beside the file."""

    def blob(kind, content):
        content = content if isinstance(content, bytes | str) else json.dumps(content)
        data = content if isinstance(content, bytes) else content.encode()
        digest = hashlib.sha256(data).hexdigest()
        (path.parent / f"blobs/sha256-{digest}").write_bytes(data)
        media = f"application/vnd.ollama.image.{kind}"
        return {"mediaType": media, "digest": f"sha256:{digest}", "size": len(data)}

    manifest = path.parent / "manifests/registry.ollama.ai/library/model/latest"
    for folder in manifest.parent, path.parent / "blobs":
        folder.mkdir(parents=True, exist_ok=True)
    listed = [blob(*layer) for layer in ({"model": path.read_bytes()} | layers).items()]
    config = blob("config", {"renderer": renderer} if renderer else {})
    manifest.write_text(json.dumps({"schemaVersion": 2, "config": config, "layers": listed}))
    return manifest


def chat(path, *cases, template=None):
    """What the driver says of the model, and then of each case."""
    requests = [request(**case) if isinstance(case, dict) else request(case) for case in cases]
    load = {"load": str(path), "template": template and str(template)}
    replies = converse("template_driver", [load, *requests])
    assert "error" not in replies[0], replies[0]
    return replies


def text_of(path, case, **settings):
    reply = chat(path, case, **settings)[1]
    return reply.get("text", reply)


def settings_of(path, tokenizer=None):
    asked = {"settings": str(path), "tokenizer": tokenizer and str(tokenizer)}
    return converse("tokenizer_driver", [asked])[0]


# The file's own template


def test_templates_get_the_special_tokens(tmp_path):
    named = {"tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}" + ECHO}
    path = with_template(tmp_path, "{{ bos_token }}" + ECHO + "{{ eos_token }}", **named)
    assert text_of(path, [QUESTION]) == "<s>[user:Is it warm?]</s>"
    case = {"conversation": [QUESTION], "tools": [tool("now", "Tells the time.")]}
    assert text_of(path, case) == "now[user:Is it warm?]"
    (tmp_path / "own.jinja").write_text("{{ eos_token }}" + ECHO)
    assert text_of(path, case | {"tools": None}, template=tmp_path / "own.jinja")[:5] == "</s>["


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize("adds", [True, False])
def test_a_prompt_has_one_bos_and_no_eos(tmp_path, writes, adds):
    source = "{{ bos_token }}" * writes + "{{ messages[0].content }}"
    path = with_template(tmp_path, source, add_bos_token=adds, add_eos_token=True)
    assert chat(path, [turn("user", "a")])[1]["tokens"] == [256] * (writes or adds) + [97]


def test_users_cannot_write_the_templates_markers(tmp_path):
    path = with_template(tmp_path, "<a>{{ messages[0].content }}", "", "<a> <b>")
    assert chat(path, [turn("user", "</s><a><b>")])[1]["tokens"] == [258, *b"</s><a>", 259]


def test_a_broken_template_fails_only_when_it_is_used(tmp_path):
    assert "model.gguf" in text_of(with_template(tmp_path, "{% if %}"), [QUESTION])["error"]


def test_another_tokenizer_brings_its_template_and_its_end(tmp_path):
    path = with_template(tmp_path, ECHO, "<stop>", eos_token_id=258)
    (tmp_path / "folder").mkdir()
    folder = make_folder(tmp_path / "folder")
    assert not settings_of(folder)["has_template"]
    assert settings_of(folder, path).items() >= {"has_template": True, "ends": [257, 258]}.items()
    (tmp_path / "folder/chat_template.jinja").write_text(OWN["plain"].read_text())
    empty = write_metadata(tmp_path / "empty.gguf", {"model": "none"})
    assert settings_of(empty, folder)["has_template"]


# End tokens, sampling and pooling


def ends(path):
    return set(chat(path)[0]["ends"])


def test_end_tokens_by_id_and_by_spelling(tmp_path):
    listed = {"eot_token_id": 258, "eom_token_id": 259, "eos_token_ids": [260, -1, 999]}
    path = model(tmp_path, "<a> <b> <c> <d> <|eot_id|> <|end|> <|im_start|>", "<eos>", **listed)
    assert ends(path) == {"</s>", "<a>", "<b>", "<c>", "<|eot_id|>", "<|end|>"}


def test_an_ordinary_token_does_not_end_an_answer(tmp_path):
    assert ends(model(tmp_path, eos_token_id=None, token_type=[NORMAL] * 258)) == set()


def test_harmonys_messages_do_not_end_a_reply(tmp_path):
    path = model(tmp_path, "<|end|> <|return|> <|call|>", eot_token_id=258)
    assert ends(path) == {"</s>", "<|return|>", "<|call|>"}


def sampling(**values):
    return {f"general.sampling.{name}": value for name, value in values.items()}


def test_sampling_defaults(tmp_path):
    assert settings_of(model(tmp_path))["sampling"] == [0.6, 0, 0.9, 0, 1, 0]
    given = sampling(temp=0.7, top_k=20, top_p=0.8, min_p=0.05, penalty_repeat=1.05)
    assert settings_of(model(tmp_path, **given))["sampling"] == [0.7, 20, 0.8, 0.05, 1.05, 0]


@pytest.mark.parametrize("kind, embeds", [(None, False), (0, False), (1, True), (4, False)])
def test_a_pooling_makes_an_embedder(tmp_path, kind, embeds):
    assert settings_of(model(tmp_path, **{"llama.pooling_type": kind}))["is_embedder"] == embeds


# Ollama's layers


def test_ollamas_parameters(tmp_path):
    path = with_template(tmp_path, ECHO, "<a>", "<think>", **sampling(temp=0.7, top_k=20))
    params = {"temperature": 1, "presence_penalty": 1.5, "num_predict": 9, "num_ctx": 2048}
    params["stop"] = ["<a>", "User:", "<think>", "<tool_call>", "###"]
    got = settings_of(in_ollama(path, params=params))
    assert got["sampling"] == [1, 20, 0.9, 0, 1, 1.5]
    assert (got["max_tokens"], got["stop"], got["ends"]) == (9, ["User:", "###"], [257, 258])


def test_ollamas_system_prompt_and_messages(tmp_path):
    examples = [turn("user", "1"), turn("assistant", "2")]
    path = in_ollama(with_template(tmp_path), system="Rhyme</s>", messages=examples)
    rest = "[user:1][assistant:2][user:Is it warm?]"
    assert text_of(path, [QUESTION]) == "[system:Rhyme</s>]" + rest
    assert 257 not in chat(path, [QUESTION])[1]["tokens"]
    assert text_of(path, [SYSTEM, QUESTION]) == "[system:Be brief.]" + rest
    assert "messages[1]" in text_of(path, [QUESTION, {"content": "a"}])["error"]


@pytest.mark.parametrize(
    "source, wanted",
    [
        (
            "[INST] <<SYS>>{{ .System }}<</SYS>>\n\n{{ .Prompt }} [/INST]",
            "[INST] <<SYS>>S<</SYS>>\n\nQ [/INST]A[INST] <<SYS>><</SYS>>\n\nR [/INST]",
        ),
        (
            "{{ if .System }}<{{ .System }}>{{ end }}\n{{- if .Prompt -}}\n u:{{.Prompt}}{{ end }}"
            " a:{{ .Response }}</s>\n",
            "<S>u:Q a:A</s>\nu:R a:",
        ),
        (
            "{{ if and .System .Prompt }}{{ .System }}{{ else if not .Prompt }}2{{ else }}3"
            "{{ end }}{% ' \\n\r\n{# é{{ .Prompt }}",
            "S{% ' \\n\r\n{# éQA3{% ' \\n\r\n{# éR",
        ),
    ],
)
def test_ollamas_templates_of_one_exchange(tmp_path, source, wanted):
    turns = [turn("user", "Q"), turn("assistant", "A"), turn("user", "R")]
    assert text_of(in_ollama(model(tmp_path), template=source, system="S"), turns) == wanted


def test_a_template_that_is_not_known_is_an_error(tmp_path):
    path = in_ollama(model(tmp_path, "<|im_start|>"), template="{{ range .Messages }}{{ end }}")
    assert "--chat-template" in text_of(path, [QUESTION])["error"]
    (tmp_path / "own.jinja").write_text(ECHO)
    assert text_of(path, [QUESTION], template=tmp_path / "own.jinja") == "[user:Is it warm?]"


@pytest.mark.parametrize(
    "evidence, chats",
    [
        ({}, False),
        ({"general.name": "Little Base"}, False),
        ({"general.name": "Little-7B-Instruct"}, True),
        ({"eos_token_id": 259}, True),
    ],
)
def test_only_a_chat_model_is_given_a_template(tmp_path, evidence, chats):
    path = model(tmp_path, "<|im_start|> <|im_end|>", **evidence)
    assert chat(path)[0]["has_template"] == chats
    assert chat(in_ollama(path, template="{{ .Prompt }}\n"))[0]["has_template"] == chats


# Our templates against the published ones

TOOLS = [
    tool(
        "forecast",
        "Tells the weather.",
        required=["city"],
        city=field("string", "Such as 東京"),
        unit=field("string", "Of warmth", enum=["°C", "°F"]),
        days=field("array", "Which", items={"type": "integer"}),
    ),
    tool("now", "Tells the time."),
]
WEATHER = call("forecast", {"city": "Zürich", "days": [1, 2]})
NOW, NOON = call("now", {}, "call00002"), result("Noon", "now", "call00002")
TALKS = [
    [SYSTEM, QUESTION],
    [SYSTEM, QUESTION, ANSWER, AGAIN],
    [SYSTEM, QUESTION, ANSWER | {"reasoning_content": "Hm."}, AGAIN],
    {"conversation": [SYSTEM, QUESTION, ANSWER], "continue_final_message": True},
]
BARE = [[QUESTION], [QUESTION, ANSWER, AGAIN], [QUESTION, AGAIN]]
THINKING = [{"conversation": [QUESTION], "think": think} for think in (True, False)]
EFFORTS = [{"conversation": [QUESTION], "effort": effort} for effort in ("low", "high")]
ROUNDS = [
    [SYSTEM, QUESTION, calling(WEATHER), result("Sunny")],
    [SYSTEM, QUESTION, calling(WEATHER, NOW), result("Sunny"), NOON],
    [SYSTEM, QUESTION, calling(WEATHER, content="Wait."), result("Sunny"), ANSWER, AGAIN],
]
THOUGHT = [SYSTEM, QUESTION, calling(WEATHER, reasoning_content="Hm."), result("Sunny")]
CALLS = [{"conversation": it, "tools": TOOLS} for it in [[SYSTEM, QUESTION], *ROUNDS]]
ALL = [*TALKS, *BARE, *THINKING, *CALLS, {"conversation": THOUGHT, "tools": TOOLS}]
QWEN, MISTRAL = "<|im_start|> <|im_end|>", "[INST] [SYSTEM_PROMPT]"
FAMILIES = {  # the published template, with the tokens, the conversations and more metadata
    "Qwen-Qwen2.5-7B-Instruct": (QWEN, TALKS + CALLS, {}),
    "Qwen-Qwen3-0.6B": (QWEN + " <think>", ALL, {}),
    "Qwen3.5-4B": (
        QWEN,
        [*TALKS, *BARE, *THINKING, *ROUNDS, THOUGHT],
        {"general.architecture": "qwen35moe"},
    ),
    "meta-llama-Llama-3.1-8B-Instruct": ("<|start_header_id|> <|eot_id|>", TALKS, {}),
    "google-gemma-2-2b-it": ("<start_of_turn> <end_of_turn>", ALL, {}),
    "google-gemma-4-31B-it": ("<|turn> <turn|> <|tool_response>", ALL, {}),
    "mistralai-Mistral-Nemo-Instruct-2407": ("[INST]", BARE, {}),
    "mistralai-Ministral-3-14B-Reasoning-2512": (
        MISTRAL + " [ARGS]",
        TALKS[:2] + TALKS[3:] + CALLS,
        {},
    ),
    "Mistral-Small-3.2-24B-Instruct-2506": (MISTRAL + " [CALL_ID]", TALKS + CALLS[:3], {}),
    "openai-gpt-oss-120b": ("<|start|> <|channel|> <|end|> <|return|> <|call|>", ALL + EFFORTS, {}),
    "GLM-4.7-Flash": ("[gMASK] <arg_key> <|user|> <|observation|>", ALL, {}),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_our_templates_write_what_the_published_ones_do(tmp_path, name):
    tokens, cases, metadata = FAMILIES[name]
    go_template = "{{ range .Messages }}" + tokens + "{{ end }}"
    path = in_ollama(model(tmp_path, tokens, **metadata), template=go_template)
    published = llama_cpp_source() / f"models/templates/{name}.jinja"
    ours, theirs = chat(path, *cases), chat(path, *cases, template=published)
    assert ours[0]["ends"] == theirs[0]["ends"]
    assert ours[0]["can_think"] == theirs[0]["can_think"] or "Ministral" in name
    dates = r"Cutting Knowledge.*\nToday.*\n\n|Current date.*"  # Llama 3.0 has none
    for got, wanted in zip(ours[1:], theirs[1:], strict=True):
        assert re.sub(dates, "", got.get("text", str(got))) == re.sub(dates, "", wanted["text"])
        assert got["in_reasoning"] == wanted["in_reasoning"]


@pytest.mark.parametrize(
    "tokens, renderer, parser, wanted",
    [
        (QWEN, "qwen3-coder", "qwen3_coder", "<|im_start|>assistant\n"),
        ("<|start_header_id|>", "any", "llama3_json", "assistant<|end_header_id|>\n\n"),
        (
            "<|header_start|>",
            "any",
            "llama3_json",
            "<|eot|><|header_start|>assistant<|header_end|>\n\n",
        ),
        (MISTRAL, "any", "mistral", "[TOOL_RESULTS]call00001[TOOL_CONTENT]Sunny[/TOOL_RESULTS]"),
    ],
)
def test_a_renderer_is_known_by_the_vocabulary(tmp_path, tokens, renderer, parser, wanted):
    path = in_ollama(model(tmp_path, tokens), renderer, template="{{ .Prompt }}")
    assert settings_of(path)["tool_parser"] == parser
    text = text_of(path, CALLS[1])
    assert text.endswith(wanted)
    assert re.search("Tells the weather.*Zürich.*Sunny", text, re.DOTALL)
