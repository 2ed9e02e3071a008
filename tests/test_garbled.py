"""Calls and reasoning as models garble them: the clear reading, or nothing wrong or lost."""

# ruff: noqa: F401, F811

import json
import re

import jiter
import pytest
from langchain_core.utils.json import parse_partial_json

from call_formats import WRITERS, dumps, each
from conversations import field, tool
from replies import calls_in, folder, joined, read, same
from support import slow_but_for

TEXT = field("string", "A")
SAVE = tool(
    "save",
    "Saves.",
    ["path"],
    path=TEXT,
    text=TEXT,
    count=field("integer", "B"),
    tags=field("array", "C", items=TEXT),
    flag=field("boolean", "D"),
)
TOOLS = [SAVE, tool("now", "Tells the time.")]
FIRST, SECOND = ("save", {"path": "a.md", "text": "hello"}), ("save", {"path": "b.md", "count": 7})
ARGUMENTS = dumps(FIRST[1])
ENVELOPE = f'{{"name": "save", "arguments": {ARGUMENTS}}}'
HEADER = "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>%s"
FORMATS = WRITERS | {
    "harmony, channel first": ("harmony", each(HEADER, gap="<|call|><|start|>assistant")),
    "llama tags": ("llama3_json", each("<function=%s>%s</function>")),
    "llama 4": ("pythonic", lambda c: f"<|python_start|>{WRITERS['pythonic'][1](c)}<|python_end|>"),
    "mistral, no id": ("mistral", each("[TOOL_CALLS]%s[ARGS]%s")),
}
PARSERS = sorted({parser for parser, _ in FORMATS.values()})
REASONING = {"harmony": "harmony", "gemma4": "gemma4"}


@pytest.fixture
def parse(read):
    return lambda parser, *replies, tools=TOOLS, **settings: read(
        parser, *replies, reasoning=REASONING.get(parser), tools=tools, **settings
    )


def is_read_as(answer, calls, text=""):
    whole = same(calls_in(answer), calls) and answer["state"] == "called"
    return whole and joined(answer, "text").strip() == text


# ---- Each marker in turn -------------------------------------------------------------------------

MARKER = re.compile(
    r"""<(?:function|parameter)=|<[^<>\s]+>|\[[A-Z_]+\]|```(?:json)?|call:|to=|functions\.|:0
    |commentary|assistant|json|function|[>}\]\[)]""",
    re.VERBOSE,
)


def garblings(reply):
    """Each marker dropped, doubled, and swapped with the next if only whitespace parts them."""
    found = list(MARKER.finditer(reply))
    for one, other in zip(found, [*found[1:], None], strict=True):
        before, after = reply[: one.start()], reply[one.end() :]
        yield f"no {one[0]}", before + after
        yield f"two {one[0]}", before + one[0] * 2 + after
        if other and not (gap := reply[one.end() : other.start()]).strip():
            is_whole = all(re.fullmatch(r"<.+>|\[.+\]", it[0]) for it in (one, other))
            fault = f"{other[0]} {one[0]}" if is_whole else "jumbled"
            yield fault, before + other[0] + gap + one[0] + reply[other.end() :]


# These need only be safe: pieces of markers that change places, and a call in another's arguments.
UNCLEAR = {"jumbled", "no )"}


@pytest.mark.parametrize("name", slow_but_for(FORMATS, ["hermes", "glm", "gemma", "harmony"]))
def test_each_marker_may_be_dropped_doubled_or_misplaced(parse, name):
    parser, write = FORMATS[name]
    cases = [
        (calls, *one) for calls in ([FIRST], [FIRST, SECOND]) for one in garblings(write(calls))
    ]
    misread = []
    for (calls, fault, reply), answer in zip(
        cases, parse(parser, *(c[2] for c in cases)), strict=True
    ):
        if is_read_as(answer, calls):
            continue
        whole = calls_in(answer)
        text = joined(answer, "text")
        is_safe = all(call in calls for call in whole) and all(
            call in whole or all(str(value) in text for value in call[1].values()) for call in calls
        )
        if not is_safe or fault not in UNCLEAR:
            misread.append((is_safe, fault, reply, answer["parts"]))
    assert not misread, "\n".join(map(repr, misread))


@pytest.mark.parametrize("name", FORMATS)
def test_a_whole_reply_in_a_code_fence_is_its_calls(parse, name):
    parser, write = FORMATS[name]
    replies = [
        f"```json\n{ENVELOPE}\n```",
        f"```\n[{ENVELOPE}]```\n",
        ENVELOPE,
        f"<tools>{ENVELOPE}</tools>",
    ]
    replies += [f"```xml\n{write([FIRST])}\n```"] * (parser != "harmony")
    for reply, answer in zip(replies, parse(parser, *replies), strict=True):
        assert is_read_as(answer, [FIRST]), (reply, answer)


# ---- What models have been seen to write ---------------------------------------------------------


def hermes(body):
    return "hermes", f"<tool_call>\n{body}\n</tool_call>"


def arguments(text):
    return hermes(f'{{"name": "save", "arguments": {text}}}')


def qwen(body):
    return "qwen3_coder", f"<tool_call>\n<function=save>\n{body}\n</function>\n</tool_call>"


def gemma(body):
    return "gemma4", f"<|tool_call>call:save{body}<tool_call|>".replace("¦", '<|"|>')


def harmony(header):
    return "harmony", header + ARGUMENTS


PATH, HELLO = "<parameter=path>\na.md\n</parameter>\n", "<parameter=text>\nhello\n</parameter>"
GLM_REST = (
    "<arg_value>a.md</arg_value><arg_key>text</arg_key><arg_value>hello</arg_value></tool_call>"
)

MEANT = [
    arguments("{'path': 'a.md', 'text': 'hello'}"),
    arguments('{path: "a.md", text: """hello""",}'),
    arguments('{"path": "a.md"\n"text": "hello"}'),
    arguments(f"{ARGUMENTS},"),
    hermes(ENVELOPE.replace('"', "'")),
    hermes(ENVELOPE[:-2]),
    hermes(ENVELOPE[1:]),
    hermes(ENVELOPE.replace("save", "functions.save")),
    ("hermes", f"````json\r\n{ENVELOPE}\r\n````"),
    hermes(ENVELOPE.replace("{", "{{").replace("}", "}}")),
    hermes(ENVELOPE.replace("arguments", "parameters")),
    hermes(ENVELOPE.replace("arguments", "args").replace("name", "tool")),
    hermes(ENVELOPE.replace("name", "function")),
    hermes(f'{{"type": "function", "function": {ENVELOPE}}}'),
    hermes(f'{{"name": "save", {ARGUMENTS[1:]}'),
    hermes(f"```json\n{ENVELOPE}\n```"),
    hermes(f"[{ENVELOPE}]"),
    hermes(f"save\n{ARGUMENTS}"),
    hermes("save(path='a.md', text='hello')"),
    ("hermes", f"<tool_call>\n{ENVELOPE}\n<tool_call>"),
    ("hermes", f'{{"tool_calls": [{ENVELOPE}]}}'),
    ("hermes", qwen(PATH + HELLO)[1]),
    ("hermes", f"<think>\n<tool_call>{ENVELOPE}</tool_call>\n</think>\n"),
    qwen("<parameter=path>\na.md\n<parameter=text>\nhello"),
    qwen("<parameter=path>a.md<parameter=text>hello"),
    qwen(f"<parameter=path>\na.md\n</path>\n{HELLO}"),
    qwen(f'<parameter name="path">a.md</parameter>\n{HELLO}'),
    qwen(f"<parameter=path=a.md</parameter>\n{HELLO}"),
    qwen("<path>a.md</path>\n<text>hello</text>"),
    qwen(f"{PATH}</function>\n{HELLO}"),
    qwen(f"<parameter=path>\n{PATH}{HELLO}"),
    qwen(f"<function=save>\n{PATH}{HELLO}"),
    qwen(ARGUMENTS),
    ("qwen3_coder", f"<tool_call>\n<function=save>\n{PATH}{HELLO}"),
    ("qwen3_coder", f"<function=save>\n{PATH}<parameter=text>\nhello\n</tool_call>"),
    ("glm47", f"<tool_call>save path</arg_key>{GLM_REST}"),
    ("glm47", f"<tool_call>save<tool_call>path</arg_key>{GLM_REST}"),
    ("glm47", f"<tool_call>save\n{ARGUMENTS}\n</tool_call>"),
    ("glm47", f"<tool_call>save<arg_key>path</arg_key><arg_key>path</arg_key>{GLM_REST}"),
    ("glm47", hermes(ENVELOPE)[1]),
    gemma("{path:\"a.md\",text:'hello'}"),
    gemma(ARGUMENTS),
    gemma("{path=¦a.md¦,text='hello'}"),
    gemma("(path=¦a.md¦, text: 'hello')"),
    gemma("{path:¦a.md¦text:¦hello¦}"),
    gemma('{path:¦a.md",text:¦hello"}'),
    gemma("{path:a.md,text:hello}"),
    ("gemma4", gemma(ARGUMENTS)[1].replace("call:", "call:default_api:")),
    ("gemma4", '```tool_code\nsave(path="a.md", text="hello")\n```'),
    ("llama3_json", f"<function=save{ARGUMENTS}</function>"),
    ("llama3_json", f"<function=save({ARGUMENTS})</function>"),
    ("llama3_json", f"<function>save</function>{ARGUMENTS}"),
    ("llama3_json", f"<function=save>{ARGUMENTS}<function>"),
    ("mistral", f"[TOOL_CALLS]{ENVELOPE}"),
    ("kimi_k2", f"<|tool_call_begin|>save<|tool_call_argument_begin|>{ARGUMENTS}"),
    harmony("<|channel|>commentary? to=functions.save<|message|>"),
    harmony("<|channel|>final to=functions.save json<|message|>"),
    harmony("<|channel|>commentary to=functions.save<|channel|>commentary<|message|>"),
    harmony("<|channel|>commentary to=functions.savecommentary<|message|>"),
    harmony("<|channel|>commentary to=functions.save?<|message|>"),
    harmony("<|channel|>commentary <|constrain|>json to=functions.save<|message|>"),
    harmony("<|channel|>commentary to=assistant<|channel|>analysis to=save code<|message|>"),
    harmony("<|channel|>commentary<|message|>to=functions.save "),
    harmony("<|channel|>analysis<|message|>Hm.<|channel|>commentary to=functions.save<|message|>"),
    harmony("<|channel|>??<|end|><|start|><|start|>assistant to=functions.save<|message|>"),
]


@pytest.mark.parametrize("parser", PARSERS + ["qwen3_coder"])
def test_a_call_with_one_clear_reading_is_that_call(parse, parser):
    replies = [reply for own, reply in MEANT if own == parser] + [ENVELOPE]
    answers = zip(replies, parse(parser, *replies), strict=True)
    misread = [(reply, one["parts"]) for reply, one in answers if not is_read_as(one, [FIRST])]
    assert not misread, "\n".join(map(repr, misread))


OTHER = dumps({"name": "save", "arguments": SECOND[1]})


@pytest.mark.parametrize(
    "parser, reply, calls, text",
    [
        (*hermes(f"{ENVELOPE}\n{OTHER}"), [FIRST, SECOND], ""),
        (*hermes(f"[{ENVELOPE}, {OTHER}]"), [FIRST, SECOND], ""),
        ("hermes", f"```json\n{ENVELOPE}\n```\n```json\n{OTHER}\n```", [FIRST, SECOND], ""),
        ("hermes", f"So.\n{ENVELOPE}\n</tool_call>", [FIRST], "So."),
        ("hermes", f"<tool_call>{ENVELOPE}\nSo.</tool_call>", [FIRST], "So."),
        ("hermes", f"<tool_call>{ENVELOPE}</tool_call>```c\nx\n```", [FIRST], "```c\nx\n```"),
        ("hermes", f"<tool_call>{ENVELOPE} So.", [FIRST], "So."),
        ("glm47", "<tool_call>now\n<tool_call>now</tool_call>", [("now", {})] * 2, ""),
        ("qwen3_coder", f"<function=save>{PATH}{HELLO}<function=now>", [FIRST, ("now", {})], ""),
        ("mistral", f"So.save[ARGS]{ARGUMENTS}", [FIRST], "So."),
        ("gemma4", "<|tool_call>call:now<tool_call|>", [("now", {})], ""),
        (*arguments('{"flag": True, "tags": ["a"}'), [("save", {"flag": True, "tags": ["a"]})], ""),
        (*arguments(r'{"text": "it\'s \d\."}'), [("save", {"text": r"it's \d\."})], ""),
        (
            *gemma("{tags:[\"a,b\",'c'],text:'a\\n'}"),
            [("save", {"tags": ["a,b", "c"], "text": "a\n"})],
            "",
        ),
    ],
)
def test_garbled_calls_among_other_things(parse, parser, reply, calls, text):
    (answer,) = parse(parser, reply)
    assert is_read_as(answer, calls, text), answer


def test_a_value_may_hold_the_tags_of_a_call(parse):
    for name in "qwen", "glm":
        parser, write = FORMATS[name]
        texts = [
            f"A call:\n{write([SECOND])}\nand so on",
            f"{write([SECOND, SECOND])}",
            "Use <parameter=count> for that.",
            "a\n<parameter=other>\nb",
            "a\n<parameter=path>\nb",
            "<function>\n<parameter name='a'>\n1\n</parameter>\n</function>\n<!-- end -->",
            "<parameter name='a'>\n1\n</parameter>",
            "<text>a</text>",
            "a\n</text>",
            "a\n</parameters>",
            "a <parameter>",
            "a\n</function>\n</tool_call>",
            "Keys go in <arg_key>k</arg_key>, so.",
        ]
        cases = [[("save", {"path": "a.md", "text": text})] for text in texts]
        cases += [[("save", {"text": "a\n<parameter=path>\nb", "path": "a.md"})]]
        for calls, answer in zip(cases, parse(parser, *map(write, cases)), strict=True):
            assert is_read_as(answer, calls), (calls, answer)


# ---- What must not pass for a call ---------------------------------------------------------------


@pytest.mark.parametrize(
    "parser, reply",
    [
        arguments('{"path": "say "hi" now"}'),
        arguments(r'{"path": "C:\new\dir"}'),
        arguments('{"path": "a.md"}}, "text": "hello"'),
        arguments('{"path": "a.md"}, "text": "hello"'),
        hermes('{"name": "save", "arguments": {"text": "no path"'),
        hermes('{"name": "save", "arguments": {"path": "a.md'),
        ("hermes", '<tool_call>{"name": "save", "arguments": {"path": "a.md"'),
        ("mistral", '[TOOL_CALLS]save[ARGS]{"path": "a.md"}, "text": "hello"}'),
        ("qwen3_coder", "<tool_call>\n<function=save>\n<parameter=path>\na.m"),
        ("qwen3_coder", "<tool_call>\n<function=save>\n<parameter=text>\na\n</parameter>"),
        qwen(f"{PATH}And then:\n{HELLO}"),
        qwen(f"{HELLO}\na.md\n</parameter>"),
        hermes(f'{{"name": "save"}} {ARGUMENTS}'),
        ("glm47", f"<tool_call>save<arg_key>path</arg_key><arg_value>b</arg_value>{GLM_REST}"),
        gemma("{path:'it's'}"),
    ],
)
def test_a_call_with_no_clear_reading_is_broken_and_kept(parse, parser, reply):
    (answer,) = parse(parser, reply)
    assert (calls_in(answer), joined(answer, "text"), answer["state"]) == ([], reply, "open")


def test_a_value_whose_key_was_dropped_does_not_join_the_one_before(parse):
    tag = "\n</parameter>\n"
    rests = [f"hello{tag}", f"7{tag}{HELLO}", f"\n['a']{tag}{HELLO}"]
    lost = [qwen(PATH + rest)[1] for rest in rests]
    for reply, answer in zip(lost, parse("qwen3_coder", *lost), strict=True):
        assert (calls_in(answer), joined(answer, "text")) == ([], reply)
    # No parameter that is left out takes a string.
    calls = [("save", {"path": "a.md", "text": f"<a>{tag}</a>"})]
    assert is_read_as(parse("qwen3_coder", FORMATS["qwen"][1](calls))[0], calls)


def test_only_an_id_is_taken_off_a_name(parse):
    names = ["saveA1b2C3d4E", "saveDocuments", "saveDocument2", "save_12345678", "loadA1b2C3d4E"]
    answers = parse("mistral", *(f"[TOOL_CALLS]{name}[ARGS]{ARGUMENTS}" for name in names))
    assert [calls_in(answer)[0][0] for answer in answers] == ["save", *names[1:]]


@pytest.mark.parametrize("name", slow_but_for(["hermes", "qwen", "gemma"], ["hermes"]))
def test_no_client_completes_a_call_that_is_cut_off(parse, name):
    parser, write = FORMATS[name]
    reply = write(
        [("save", {"path": 'é"\\\x01]', "tags": ["a", [1.5, {"b": None}]], "flag": True})]
    )
    broken = 0
    for answer in parse(parser, *(reply[:end] for end in range(len(reply))), cut_off=True):
        if ending := joined(answer, "broken"):
            broken += 1
            text = joined(answer, "arguments") + ending
            assert parse_partial_json(text) is None, answer
            with pytest.raises(ValueError):
                jiter.from_json(text.encode(), partial_mode=True)
    assert broken > 50


def test_a_call_that_is_begun_again_in_mid_value_is_broken(parse):
    for name in "qwen", "glm":
        parser, write = FORMATS[name]
        start = write([FIRST]).partition(".md")[0]
        (answer,) = parse(parser, start + write([FIRST]))
        assert (calls_in(answer), joined(answer, "text")) == ([FIRST], start)


@pytest.mark.parametrize("parser", PARSERS)
def test_text_that_only_looks_like_a_call_stays_text(parse, parser):
    replies = [
        f"```json\n{ENVELOPE.replace('save', 'load')}\n```",
        f"```json\n{ENVELOPE}\n```\nThat is how a call looks.",
        f"A call looks so:\n```json\n{ENVELOPE}\n```",
        '```json\n{"name": "now"}\n```',
        f"```json\n{dumps({'name': 'save', 'parameters': SAVE['function']['parameters']})}\n```",
        "```python\nsave(path)\nnow()\n```",
        f"```python\nsave = {ARGUMENTS}\n```",
        "now {or never}, save: 1, unsave{} [1, 2] final analysis to=me </tool_call> `</think>`",
        "final",
        "[",
    ]
    for reply, answer in zip(replies, parse(parser, *replies), strict=True):
        assert answer["parts"] == [["text", reply]]


@pytest.mark.parametrize("parser", PARSERS)
def test_json_that_names_no_tool_still_streams(parse, parser):
    replies = [
        f'```json\n{{"{key}": "Ada", "arguments": "{"x" * 80}"}}\n```' for key in ("name", "a")
    ]
    for answer in parse(parser, *replies):
        assert answer["text_pieces"] > 80


def test_a_bound_answer_is_read_as_it_stands(parse):
    for reply in ENVELOPE, f"```json\n{ENVELOPE}\n```":
        (answer,) = parse("hermes", reply, is_json=True)
        assert answer["parts"] == [["text", reply]]
    calls = [("save", {"path": "a <parameter=text>\nb"})]
    (answer,) = parse("qwen3_coder", FORMATS["qwen"][1](calls), is_forced=True)
    assert is_read_as(answer, calls)


@pytest.mark.parametrize(
    "parser, pattern",
    [
        ("hermes", '```json\n{"name": "save", "arguments": %s}\n```'),
        ("hermes", "<tool_call>{'name': 'save', 'arguments': %s}</tool_call>"),
        ("hermes", '<tool_call>{"name": "s\\u0061ve", "arguments": %s}</tool_call>'),
        ("hermes", '<tool_call>{"type": "x", "name": "save", "arguments": %s}</tool_call>'),
        ("hermes", '<think><tool_call>{"name": "save", "arguments": %s}</tool_call></think>'),
        ("llama3_json", '{"parameters": %s, "name": "save"}'),
        ("mistral", "save[ARGS]%s"),
        ("gemma4", "<|tool_call>save%s<tool_call|>"),
        ("harmony", "<|channel|>commentary? to=functions.save<|message|>%s"),
        ("harmony", "<|channel|>commentary to=functions.save, json<|message|>%s"),
    ],
)
def test_a_strict_call_that_its_grammar_missed_is_checked(parse, parser, pattern):
    tools = [{"function": SAVE["function"] | {"strict": True}}]
    values = [
        {"count": 7, "path": "é/\n"},
        {"count": 7},
        {"path": "a", "count": 1.5},
        {"path": "a", "x": 1},
    ]
    good, *bad = parse(parser, *(pattern % dumps(one) for one in values), tools=tools)
    assert calls_in(good) == [("save", values[0])]
    assert [calls_in(answer) for answer in bad] == [[], [], []]


# ---- Reasoning -----------------------------------------------------------------------------------

NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    "parser, reply, reasoning, text",
    [
        ("think", "<think><think>A</think>\n</think>B", "A", "B"),
        ("think", "A\n</think>\n\nB", "", "A\nB"),
        ("think", "<think>A</think>B\n</think>\nC", "A", "B\nC"),
        ("think", "It ends with </think>, or\n```\n</think>\n```", "", None),
        ("think", "From <think> to\n</think>", "", None),
        ("mistral", "[THINK][THINK]A[/THINK][/THINK]B", "A", "B"),
        ("gemma4", "<|channel>\nA<channel|>B", "A", "B"),
        ("gemma4", "<|channel><|channel>thought\nA<channel|><channel|>B", "A", "B"),
        ("gemma4", "thought\n<channel|>B", "", "B"),
        ("gemma4", "thought\nbought", "", None),
        ("harmony", f"<|channel|>commentary?{NEXT}{FINAL}B", "", "B"),
        ("harmony", f"<|channel|>commentary?commentary?{NEXT}{FINAL}B", "", "B"),
        ("harmony", f"<|channel|>We wonder{NEXT}{FINAL}B", "We wonder", "B"),
        ("harmony", "<|channel|>commentary?<|message|>B", "", "B"),
        ("harmony", "<|channel|><|message|>B", "", "B"),
        ("harmony", f"<|channel|>analysis No functions.f {{}}{NEXT}B", "No functions.f {}", "B"),
        ("harmony", "<|channel|>final B<|message|>", "", "B"),
        ("harmony", f"<|channel|>analysis A<|message|>{NEXT}{FINAL}B", "A", "B"),
        ("harmony", "<|channel|>final B {1}", "", "B {1}"),
    ],
)
def test_garbled_reasoning_leaves_no_marker(read, parser, reply, reasoning, text):
    (answer,) = read("none", reply, reasoning=parser)
    assert (joined(answer, "reasoning"), joined(answer, "text")) == (reasoning, text or reply)


def test_each_marker_of_a_harmony_answer_may_be_garbled(read):
    reply = f"<|channel|>analysis<|message|>Hm.{NEXT}{FINAL}Four."
    replies = [garbled for fault, garbled in garblings(reply) if fault not in UNCLEAR]
    answers = zip(replies, read("harmony", *replies, reasoning="harmony"), strict=True)
    wanted = [["reasoning", "Hm."], ["text", "Four."]]
    assert [(reply, one["parts"]) for reply, one in answers if one["parts"] != wanted] == []
