"""A model's text to reasoning, answer and tool calls, however it is cut."""

# ruff: noqa: F401, F811, SIM905

import ast
import json
import random
import re

import pytest
from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment
from transformers import PreTrainedTokenizerFast

from call_formats import WRITERS, dumps
from conversations import MORE, OWN, call, calling, tool, turn
from library import Refused, library
from puppets import asked, encode, puppet
from replies import CALLS, QUESTION, TOOLS, calls_in, folder, joined, read, read_format, same
from support import converse

# ---- Published templates -------------------------------------------------------------------------

ENDS = "<|im_end|> </s> <|eot_id|> <|call|> <|tool_response> <｜end▁of▁sentence｜>".split()
THOUGHT, REMARK = "Hm, so.", "Let me see."


def render(tokenizer, source, messages, opens):
    settings = {"tools": TOOLS, "add_generation_prompt": opens, "enable_thinking": True}
    # transformers refuses Kimi's append, and drops the None that DeepSeek-R1 needs.
    if ".append(" in source or "```json" in source:
        jinja = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        jinja.filters["tojson"] = dumps
        return jinja.from_string(source).render(messages=messages, **settings)
    return tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **settings)


def written(tokenizer, source, message):
    """What a model would write after the prompt to give this message; "" if it cannot."""
    prompt = render(tokenizer, source, [QUESTION], True).partition("Well?")[2]
    try:
        whole = render(tokenizer, source, [QUESTION, message], False).partition("Well?")[2]
    except (TemplateError, TypeError):
        return ""
    start, opened, _ = prompt.partition("<think>")
    reply = whole.removeprefix(start)
    if opened:
        reply = reply.removeprefix(opened) if "</think>" in reply else f"</think>{reply}"
    return reply[: min([reply.find(end) for end in ENDS if end in reply], default=None)]


@pytest.mark.parametrize("path", [OWN["markers"], *MORE], ids=lambda path: path.stem)
def test_calls_come_back_from_their_own_template(read, folder, path):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )
    source = path.read_text(encoding="utf-8")
    if "tool_calls" not in source:
        pytest.skip("the template writes no calls")
    form = dumps if "```json" in source else dict
    cases = []
    for calls in [CALLS, *([one] for one in CALLS)]:
        made = [call(name, form(arguments)) for name, arguments in calls]
        for content in REMARK, "", None:
            message = calling(*made, content=content, reasoning_content=THOUGHT)
            reply = written(tokenizer, source, message)
            if all(name in reply for name, _ in calls):
                cases.append((calls, reply))
    assert len(cases) >= len(CALLS)
    answers = read(None, *(reply for _, reply in cases), template=path, thinking=1)
    for (calls, reply), answer in zip(cases, answers, strict=True):
        assert same(calls_in(answer), calls), reply
        assert answer["state"] == "called"
        assert joined(answer, "reasoning") == (THOUGHT if THOUGHT in reply else "")
        assert joined(answer, "text") == "".join(re.findall(rf"{REMARK}|\(silence\)", reply))


# ---- Every format --------------------------------------------------------------------------------

every_format = pytest.mark.parametrize("name", WRITERS)


def random_value(rng, depth):
    pieces = [*"\"'\\/\n\r\t\0\x7f <>{}[](),:=é🦩\u2028", "\\u", "</", "<|", "true", "None", "12"]
    text = "".join(rng.choices(pieces, k=rng.randrange(8)))
    values = [text, rng.randrange(-(10**20), 10**20), rng.random() * 10 ** rng.randrange(-30, 30)]
    values += [True, False, None]
    if depth:
        items = [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        values = [text, items, {f"k{n} é": item for n, item in enumerate(items)}]
    return rng.choice(values)


@every_format
def test_calls_survive_every_cut(read, name):
    rng = random.Random(name)
    cases = [CALLS]
    for _ in range(20):
        arguments = {"list": [random_value(rng, depth) for depth in range(3)]}
        while not isinstance(arguments.get("text"), str):
            arguments["text"] = random_value(rng, 1)
        cases.append([("sky", arguments)])
    answers = read_format(read, name, *map(WRITERS[name][1], cases))
    for calls, answer in zip(cases, answers, strict=True):
        assert same(calls_in(answer), calls), answer
        assert (answer["state"], joined(answer, "text")) == ("called", "")


@every_format
def test_a_string_streams_as_it_is_written(read, name):
    cases = [[("sky", {key: "x" * 80})] for key in ("text", "maybe")]
    for answer in read_format(read, name, *map(WRITERS[name][1], cases)):
        assert answer["pieces"] > 60


@every_format
def test_an_unfinished_call_is_neither_lost_nor_taken_for_good(read, name):
    wanted = ("sky", {"text": "é", "count": 12})
    whole = WRITERS[name][1]([wanted])
    replies = [whole[:size] for size in range(whole.index("sky") + 1, len(whole))]
    answers = read_format(read, name, *replies, cut_off=True)
    for reply, answer in zip(replies, answers, strict=True):
        if calls_in(answer):
            assert calls_in(answer) == [wanted]
        else:
            assert joined(answer, "text").lstrip() == reply.lstrip()
        assert answer["state"] == "open"


@every_format
def test_arguments_take_the_types_of_the_schema(read, name):
    mistyped = {"text": 1.5, "count": "3", "ratio": "2.5", "flag": "true", "list": '["é"]'}
    (answer,) = read_format(read, name, WRITERS[name][1]([("sky", mistyped | {"map": "no"})]))
    typed = {"text": "1.5", "count": 3, "ratio": 2.5, "flag": True, "list": ["é"], "map": "no"}
    assert same(calls_in(answer), [("sky", typed)])


# ---- Single cases --------------------------------------------------------------------------------

NOW = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
CALLED = [["call", "now"], ["arguments", "{}"], ["whole", ""]]


def text(words):
    return [["text", words]]


def thought(words):
    return [["reasoning", words]]


@pytest.mark.parametrize(
    "schema, bare, value",
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "integer"]}, "2.5", "2.5"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "['a', (1,)]", ["a", [1]]),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[a]", "[a]"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/zip"}, "10115", "10115"),
        ({"$ref": "#/$defs/loop"}, "7", 7),
        ({"type": "boolean"}, " True ", True),
        ({"type": "integer"}, "None", None),
        ({"type": "integer"}, "007", "007"),
        ({"type": "string"}, "", ""),
        ({}, '{"a": 1}', {"a": 1}),
        (True, "a b", "a b"),
    ],
)
def test_a_bare_value_is_typed_by_its_schema(read, schema, bare, value):
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}] * 9}
    parameters = {"properties": {"a": schema}, "$defs": {"zip": {"type": "string"}, "loop": loop}}
    reply = f"<tool_call><function=f><parameter=a>\n{bare}\n</parameter></function></tool_call>"
    (answer,) = read("qwen3_coder", reply, tools=[{"name": "f", "parameters": parameters}])
    assert same(calls_in(answer), [("f", {"a": value})])


@pytest.mark.filterwarnings("ignore:invalid escape")
def test_python_is_read_as_python_reads_it(read):
    source = r"(a='\x41\101\0\U0001F9A9\u00e9\a\v\'\/', b=(1,), c=(), d={'k': [1, 2,],},"
    source += "\n e='''x'y''', f=\"\"\"\"z\"\n\"\"\", g='a\\\nb', h='', i=-1.5E+3 , )"
    keywords = ast.parse(f"now{source}").body[0].value.keywords
    (answer,) = read("pythonic", f"[now{source}]")
    assert same(calls_in(answer), [("now", {k.arg: ast.literal_eval(k.value) for k in keywords})])


@pytest.mark.parametrize(
    "parser, reply, parts",
    [
        ("hermes", f"<think>A</think>\n\n{NOW}\n{NOW}\n", thought("A") + CALLED * 2),
        ("hermes", f"A\n{NOW}\nB ", text("A") + CALLED + text("\nB ")),
        ("hermes", '<tool_call>{"arguments": {}, "id": "1", "name": "now"}</tool_call>', CALLED),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', CALLED),
        ("hermes", '<tool_call>{"name": "n\\u006fw", "arguments": null}', CALLED),
        ("hermes", '<tool_call>{"name": "now"}\n</tool', CALLED),
        ("hermes", NOW.replace("now", "other"), [["call", "other"], *CALLED[1:]]),
        ("hermes", f"<think>A {NOW} B</think>C", thought(f"A {NOW} B") + text("C")),
        ("hermes", f"<think>A\n{NOW}", thought("A") + CALLED),
        ("qwen3_coder", "<function=now>\n</function>\n</tool_call>", CALLED),
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "now"}', CALLED),
        ("llama3_json", "So: <function=now>{}</function>", text("So:") + CALLED),
        ("pythonic", "<|python_start|>[now(), now()]<|python_end|>", CALLED * 2),
        ("mistral", "A[TOOL_CALLS]now{}", text("A") + CALLED),
    ],
)
def test_calls_among_other_text(read, parser, reply, parts):
    (answer,) = read(parser, reply)
    assert answer["parts"] == parts


@pytest.mark.parametrize(
    "parser, reply",
    [
        ("hermes", " Write <tool_call> and </tool_call>. \n"),
        ("hermes", '<tool_call>{"name": 1, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "city": "Oslo"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "name": "sky"}</tool_call>'),
        ("hermes", NOW.replace("{}", '{"a": Oslo}')),
        ("hermes", NOW.replace("{}", '{"a": "\\x41"}')),
        ("hermes", NOW.replace("{}", '{"a": 01}')),
        ("hermes", NOW.replace("{}", "[]")),
        ("hermes", NOW.replace("{}", '"{} x"')),
        ("hermes", NOW.replace("{}", '{"a": ' + "[" * 48 + "]" * 48 + "}")),
        ("qwen3_coder", "Like <function=other></function>"),
        ("glm45", "<tool_call> tags hold calls"),
        ("glm45", "<tool_call>now<arg_value>1</arg_value></tool_call>"),
        ("llama3_json", ' {"name": "Ada", "parameters": {}}'),
        ("llama3_json", '{"age": 3, "name": "now"}'),
        ("llama3_json", 'Send {"name": "now", "parameters": {}}'),
        ("pythonic", "[len(x), 2]"),
        ("pythonic", "[now(1)]"),
        ("pythonic", "[now(a=(1))]"),
        ("pythonic", "[now(a=1+2)]"),
        ("mistral", "[TOOL_CALLS]"),
        ("none", NOW),
    ],
)
def test_what_is_no_good_call_comes_back_as_text(read, parser, reply):
    (answer,) = read(parser, reply)
    assert (calls_in(answer), joined(answer, "text"), answer["state"]) == ([], reply, "open")


def test_a_good_call_is_read_after_a_broken_one(read):
    broken = NOW.replace("{}", "{]")
    (answer,) = read("hermes", broken + NOW)
    assert (calls_in(answer), joined(answer, "text")) == ([("now", {})], broken)
    assert answer["state"] == "open"


def test_json_arguments_keep_their_bytes(read):
    arguments = '{ "text":"\\u00e9\\/" ,\n "ratio": 1.50E+0}'
    (answer,) = read("hermes", NOW.replace("now", "sky").replace("{}", arguments))
    assert joined(answer, "arguments") == arguments


@pytest.mark.parametrize(
    "settings, reply, parts, state",
    [
        ({"max_calls": 0}, NOW, text(NOW), "open"),
        ({"tools": []}, NOW, text(NOW), "open"),
        ({"max_calls": 1}, f"{NOW}A{NOW}", CALLED, "called"),
        ({"stop": "now"}, f"no{NOW}w now!", text("no") + CALLED + text("w "), "stopped"),
        ({"stop": "B"}, f"AB{NOW}", text("A"), "stopped"),
        ({"cut_off": True}, f"<think>A {NOW}", thought(f"A {NOW}"), "open"),
    ],
)
def test_a_request_limits_the_calls(read, settings, reply, parts, state):
    (answer,) = read("hermes", reply, **settings)
    assert (answer["parts"], answer["state"]) == (parts, state)


ANALYSIS = "<|channel|>analysis<|message|>A<|end|><|start|>assistant"


@pytest.mark.parametrize(
    "parser, reply, parts",
    [
        ("qwen3", "<think>\nA\n</think>\n\nB", text("B")),
        ("mistral", "[THINK]A[/THINK]B", text("B")),
        ("gemma4", "<|channel>thought\nA\n<channel|>B", text("B")),
        ("harmony", f"{ANALYSIS}<|channel|>final<|message|>to=B", text("to=B")),
        ("harmony", f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>{{}}", text("{}")),
        (
            "harmony",
            f"{ANALYSIS}<|channel|>commentary<|message|>B<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.now <|constrain|>json<|message|>{}",
            text("B") + CALLED,
        ),
    ],
)
def test_reasoning_is_split_off(read, parser, reply, parts):
    (answer,) = read("harmony", reply, reasoning=parser)
    assert answer["parts"] == thought("A") + parts


def test_an_unknown_parser_is_refused_with_the_choices(folder):
    for kind, choice in ("tool", "qwen3_coder"), ("reasoning", "deepseek_r1"):
        (reply,) = converse("reply_driver", [{"load": str(folder), f"{kind}_parser": "x"}])
        assert f'no {kind} parser "x"' in reply["error"] and choice in reply["error"]


# ---- Through the engine --------------------------------------------------------------------------

OSLO = '<tool_call>\n{"name": "sky", "arguments": {"text": "Oslo"}}\n</tool_call>'
SONG = "abcdefghijklmnopqrstuvwxyz"
SHORT = [tool("sky", "A"), tool("now", "B")]


@pytest.fixture(scope="module")
def api():
    replies = {
        asked("Go"): f"<think>\nTwo places.\n</think>\n\n{OSLO}\n{NOW}",
        asked("Muse"): "<think>\nOne, two, three, four\n</think>\n\nLong.",
        "One, t\n</think>": "\n\nShort.",
        asked(f"Say {SONG}"): f"<think>{SONG}</think>Done.",
        "It is": " <think> so",
    }
    with library(puppet(replies)) as loaded:
        yield loaded


def test_a_request_gives_the_events_of_two_calls(api):
    reply = api.chat("Go", tools=json.dumps(SHORT), max_calls=-1)
    starts, ends = reply.of("call"), reply.of("call_end")
    assert [(one.call_index, one.text) for one in starts] == [(0, "sky"), (1, "now")]
    assert len({one.call_id for one in starts}) == 2
    assert [(one.call_index, one.call_is_whole) for one in ends] == [(0, 1), (1, 1)]
    pieces = [one.text for one in reply.of("arguments") if one.call_index == 0]
    assert "".join(pieces) == '{"text": "Oslo"}' and len(pieces) > 4
    assert (reply.reasoning, reply.text, reply.finish) == ("Two places.", "", "calls")


def test_a_request_may_end_after_or_within_a_call(api):
    tools = json.dumps(SHORT)
    one = api.chat("Go", tools=tools, max_calls=1)
    assert (len(one.of("call")), one.finish) == (1, "calls")
    cut = api.chat("Go", tools=tools, max_calls=-1, max_tokens=len(one.tokens) - 5)
    assert (cut.of("call_end")[0].call_is_whole, cut.finish) == (0, "length")
    assert cut.text == OSLO.partition('"}}')[0]
    assert api.chat("Go", tools=tools).text == f"{OSLO}\n{NOW}"


def test_a_thinking_budget_makes_the_model_answer(api):
    start = "<think>\nOne, t"
    reply = api.chat("Muse", thinking_budget=len(encode(start)), logprobs=True)
    assert (reply.reasoning, reply.text, reply.finish) == ("One, t", "Short.", "end")
    assert reply.tokens[:-1] == encode(f"{start}\n</think>\n\nShort.")
    assert reply.of("token")[len(encode(start))].logprob < -10
    assert api.chat("Muse", thinking_budget=100).text == "Long."
    with pytest.raises(Refused, match="thinking_budget"):
        api.chat("Muse", thinking_budget=-1)


def test_a_thinking_budget_holds_while_drafts_are_accepted(api):
    for size in range(1, len(SONG)):
        reply = api.chat(f"Say {SONG}", thinking_budget=1 + size)
        assert reply.tokens[:-1] == encode(f"<think>{SONG[:size]}\n</think>")


def test_a_continued_answer_goes_on_in_mid_text(api):
    messages = json.dumps([QUESTION, turn("assistant", "It is")])
    assert api.generate(messages=messages, continue_final_message=True).text == " <think> so"
