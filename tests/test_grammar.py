"""Grammars against the jsonschema package and Python's re."""

import datetime
import enum
import itertools
import json
import random
import re
import unicodedata
import uuid
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, AnyUrl, Base64Bytes, BaseModel, Field, IPvAnyAddress, TypeAdapter

import grammars
from call_formats import WRITERS, dumps
from conversations import MORE, OWN
from grammars import GOOD, SKY, function, loads, validator
from schemas import DRAFTS, ZOD, random_schema

folder, play, accepted = grammars.folder, grammars.play, grammars.accepted


# ---- Schemas ----


def test_random_walks_through_random_schemas_are_valid(play):
    schemas = [random_schema(seed) for seed in range(300)]
    requests = [{"json_schema": s, "seed": at, "check": at < 12} for at, s in enumerate(schemas)]
    for schema, answer in zip(schemas, play(requests), strict=True):
        assert answer.ended
        validator(schema).validate(loads(answer.text))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=1, multiple_of=0.125)


class Tree(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    born: datetime.datetime
    day: datetime.date | None = None
    span: datetime.timedelta
    key: uuid.UUID
    link: AnyUrl
    price: Annotated[str, Field(pattern=r"^\d+\.\d\d$")]
    pair: tuple[int, str]
    counts: dict[Colour, int]
    shades: set[Colour] = set()
    codes: dict[Annotated[str, Field(pattern="^[a-z]+$")], bool] = Field(min_length=1)
    children: list["Tree"] = Field([], max_length=1)


def test_what_pydantic_describes_it_can_read(play):
    requests = [{"json_schema": Tree.model_json_schema(), "seed": seed} for seed in range(20)]
    for answer in play(requests):
        Tree.model_validate_json(answer.text)


class Start(BaseModel):
    kind: Literal["start"] = "start"
    fast: bool = False


class Stop(BaseModel):
    kind: Literal["stop"] = "stop"


def test_a_tag_with_a_default_is_written(play):
    steps = TypeAdapter(Annotated[Start | Stop, Field(discriminator="kind")])
    schema, kinds = steps.json_schema(), set()
    for answer in play([{"json_schema": schema, "seed": seed} for seed in range(20)]):
        validator(schema).validate(json.loads(answer.text))
        kinds.add(steps.validate_json(answer.text).kind)
    assert kinds == {"start", "stop"}


def test_what_pydantic_writes_is_allowed(accepted):
    fields = {
        "born": "2024-02-29T23:59:01+01:00",
        "span": "P3DT4H",
        "key": uuid.UUID(int=7, version=4),
    }
    fields |= {
        "link": "https://example.org:8080/a/b?c=d#e",
        "price": "1.50",
        "pair": (-3, "é\t🦩/"),
    }
    fields |= {"counts": {"red": 1, "blue": 2}, "codes": {"a": True, "bc": False}}
    child = Tree(pet=Cat(kind="cat", lives=9), **fields)
    tree = Tree(pet=Dog(kind="dog", weight=0.375), children=[child], **fields)
    value = json.loads(tree.model_dump_json())
    texts = [tree.model_dump_json(), dumps(value), json.dumps(value, indent=4)]
    texts.append(json.dumps(value, indent="\t"))
    assert accepted(Tree.model_json_schema(), texts) == texts


VALUES = [
    None,
    True,
    0,
    1,
    2,
    7,
    1.5,
    "",
    "a",
    "ab",
    "abc",
    "é",
    [],
    [1],
    [1, "a"],
    [1, 2, 3],
    ["a"],
]
VALUES += [[1, 1], [2, 1], [1, 2, 1]]
VALUES += [{}, {"a": 1}, {"a": "x"}, {"b": 1}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}]
INTEGER, OPEN = {"type": "integer"}, {"type": "object", "additionalProperties": True}
NUMBER = {"type": "number"}
EXACT = [
    {"not": {"enum": [1, "a", None, [1], {"a": 1}]}, "type": ["null", "number", "string"]},
    {"oneOf": [INTEGER, NUMBER]},
    {"oneOf": [NUMBER | {"minimum": 1}, NUMBER | {"maximum": 2}]},
    {"type": "string", "oneOf": [{"pattern": "b"}, {"maxLength": 2}]},
    INTEGER | {"not": {"multipleOf": 2}},
    {"enum": VALUES, "not": {"type": "object"}, "uniqueItems": True, "minItems": 2},
    {"enum": VALUES, "not": {"const": [1, "a"]}, "properties": {"a": INTEGER}},
    OPEN | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    OPEN | {"properties": {"a": True, "b": True}, "dependentRequired": {"a": ["b"]}},
    OPEN | {"dependentSchemas": {"a": {"maxProperties": 2}}},
    OPEN | {"if": {"properties": {"a": INTEGER}}, "then": {"required": ["b"]}},
    OPEN | {"minProperties": 2},
    OPEN | {"propertyNames": {"anyOf": [{"const": "a"}, {"pattern": "b"}]}},
    {
        "type": "object",
        "allOf": [{"properties": {"a": True}}],
        "unevaluatedProperties": {"const": 2},
    },
    {"type": "array", "allOf": [{"prefixItems": [True]}], "unevaluatedItems": {"type": "string"}},
    {"type": "array", "contains": {"const": 1}},
    {"type": "array", "contains": INTEGER, "minContains": 2, "maxContains": 2},
    {"type": "array", "uniqueItems": True},
    {"$ref": "#int", "$defs": {"a": INTEGER | {"$anchor": "int"}}},
    {"$dynamicRef": "#int", "$defs": {"a": INTEGER | {"$dynamicAnchor": "int"}}},
    {
        "$id": "https://example.org/a/b/root.json",
        "$ref": "../c/inner.json",
        "$defs": {
            "x": {"type": "null"},
            "inner": {"$id": "/a/c/inner.json", "$ref": "#/$defs/x", "$defs": {"x": INTEGER}},
        },
    },
    {
        "$schema": DRAFTS[0],
        "allOf": [{"$ref": "#small", "type": "string"}],
        "definitions": {"a": NUMBER | {"id": "#small", "maximum": 2, "exclusiveMaximum": True}},
    },
    OPEN | {"$schema": DRAFTS[1], "dependencies": {"a": ["b"], "b": {"maxProperties": 2}}},
    {
        "$schema": "http://json-schema.org/draft-03/schema#",
        "type": [NUMBER | {"divisibleBy": 2}, "object", "null"],
        "disallow": "null",
        "extends": {"properties": {"a": {"type": "any", "required": True}}},
        "additionalProperties": True,
    },
    {"type": ["string", "integer"], "format": "google-datetime"},
    {"enum": ["a", 1, "2023-02-29", "2024-02-29"], "format": "date"},
    True,
    {},
    {"type": ["integer", "string"], "enum": [1, 7, "a", "abc", None], "maximum": 3, "maxLength": 2},
    {"allOf": [{"enum": [1, 2, "a"]}, {"enum": [2.0, "a", 7]}]},
    {"const": None},
    {"const": {"a": 1}},
    {"oneOf": [{"type": "string"}, INTEGER | {"maximum": 1}, INTEGER | {"minimum": 2}]},
    {"type": "string", "pattern": "^(ab)*c?$", "minLength": 1, "maxLength": 2},
    {"type": "array", "prefixItems": [INTEGER], "items": {"type": "string"}, "minItems": 1},
    {"type": "array", "items": False},
    {"type": "array", "items": {"enum": [1, 2, 3, "a", 1.0]}, "uniqueItems": True, "minItems": 1},
    {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "maxItems": 2},
    {"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3},
    OPEN | {"properties": {"a": INTEGER}},
    OPEN | {"properties": {"a": {"not": {}}}},
    OPEN | {"properties": {"a": True, "b": True}, "minProperties": 2, "maxProperties": 2},
    OPEN | {"patternProperties": {"^a": {"type": "string"}}, "maxProperties": 2},
    {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["b"]},
    {"allOf": [OPEN | {"properties": {"a": INTEGER}}, {"additionalProperties": {"maximum": 1}}]},
    {
        "$ref": "#/$defs/a%20b~1c",
        "$defs": {"a b/c": {"type": ["array", "integer"], "items": {"$ref": "#"}}},
    },
]


@pytest.mark.parametrize("schema", EXACT, ids=dumps)
def test_just_the_valid_values_are_allowed(accepted, schema):
    expected = [dumps(value) for value in VALUES if validator(schema).is_valid(value)]
    assert expected
    assert accepted(schema, [dumps(value) for value in VALUES]) == expected


def test_number_ranges_are_exact(play):
    dice, cases = random.Random(1), []
    points = [0, 1, -1, 5, 19, 20, 99, 100, 123, -123, 1000, 0.5, -0.25, 19.75, 2**53 + 1, 1e300]
    texts = [str(point + shift) for point in points[:-1] for shift in (-1, 0, 1)]
    texts += ["0.99999999999999999", "20.00000000000000001", "19.7499", "0.0001"]
    for _ in range(60):
        low, high = sorted(dice.sample(points, 2))
        schema = {"type": dice.choice(["integer", "number"])}
        schema[dice.choice(["minimum", "exclusiveMinimum"])] = low
        schema[dice.choice(["maximum", "exclusiveMaximum"])] = high
        schema |= dice.choice([{}, {}, {"multipleOf": 5}])
        cases += [({"anyOf": [schema, {"type": "null"}]}, text) for text in texts]
    answers = play([{"json_schema": schema, "reply": text} for schema, text in cases])
    for (schema, text), answer in zip(cases, answers, strict=True):
        is_valid = validator(schema).is_valid(json.loads(text))
        # A text at the edge of what a double holds may be kept out, though it is valid.
        assert answer.ended == is_valid or (len(text) > 15 and is_valid), (schema, text)


def random_expression(dice, depth):
    def inner():
        return random_expression(dice, depth - 1)

    if depth == 0:
        sets = ["a", "B", ".", "[^a]", "[a-é]", r"\x62", r"\.", r"\S", r"\W", "\n"]
        return dice.choice([*sets, "^", "$", r"\b", r"\B", "(?<=a)", "(?<![ b])"])
    count = dice.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?", "{1,20}"])
    forms = [inner() + inner(), f"(?:{inner()}|{inner()})", f"(?:{inner()}){count}"]
    forms.append(f"(?{dice.choice('ism')}:{inner()})")
    return dice.choice(forms + [f"(?={inner()}){inner()}", f"(?!{inner()}){inner()}"])


@pytest.mark.parametrize("count", [30, pytest.param(150, marks=pytest.mark.slow)])
def test_random_patterns_match_as_in_python(play, count):
    """Dialects differ on é and on a last line feed, so a text with one may be kept out of both a
    pattern and its opposite. Before 3.14, Python finds no \\B in the empty text."""
    dice = random.Random(count)
    texts = ["".join(t) for size in range(4) for t in itertools.product("abé \n", repeat=size)]
    shapes = ["%s", "^%s$", "(?i)%s"]
    patterns = [dice.choice(shapes) % random_expression(dice, 3) for _ in range(count)]
    cases = [
        (p, text, dice.random() < 0.5) for p in patterns for text in dice.sample(texts[1:], 16)
    ]
    requests = []
    for pattern, text, wanted in cases:
        string = {"pattern": pattern} if wanted else {"not": {"pattern": pattern}}
        schema = {"anyOf": [string | {"type": "string"}, {"type": "null"}]}
        requests.append({"json_schema": schema, "reply": dumps(text)})
    for (pattern, text, wanted), answer in zip(cases, play(requests), strict=True):
        is_valid = bool(re.search(pattern, text)) == wanted
        is_disputed = "é" in text or text.endswith("\n")
        assert answer.ended == is_valid or (is_disputed and is_valid), (pattern, text, wanted)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^[\w ]{17,20}$",
        r"^x(ab){8,16}(c|d)$",
        r"^(?=.*b)[ab]{18,}$",
        r"^a{1,17}b{1,17}$",
        r"^((?!aab).)*$",
        r"^[^]b]+[]b]$",
        r"(?x) ^ a+ (?# one) b  # two",
    ],
)
def test_counts_and_rarer_spellings(accepted, pattern):
    texts = [f"x{'ab' * n}c" for n in (7, 8, 16, 17)]
    texts += ["a" * n + end for n in range(15, 22) for end in ("", "b")]
    valid = [dumps(text) for text in texts if re.search(pattern, text)]
    assert valid
    assert accepted({"pattern": pattern}, list(map(dumps, texts)), check=True) == valid


@pytest.mark.parametrize(
    "name, good, bad",
    [
        ("email", "o'neil.x+y@mail.example.org", "a..b@example.org"),
        ("uuid", "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-02d3-a456-426614174000"),
        ("date-time", "2000-02-29T10:00:00.5Z", "1900-02-29T10:00:00Z"),
    ],
)
def test_zods_patterns(accepted, name, good, bad):
    schema = {"type": "string", "pattern": ZOD[name]}
    assert accepted(schema, [dumps(good), dumps(bad)]) == [dumps(good)]


@pytest.mark.parametrize(
    "name, kind, usual",
    [
        ("date-time", datetime.datetime, ["2000-02-29T10:00:00.123456789Z"]),
        ("time", datetime.time, ["23:59:59-08:00"]),
        ("duration", datetime.timedelta, ["P1Y2M3DT4H5M6S", "PT86400S"]),
        ("uuid", uuid.UUID, [str(uuid.UUID(int=0))]),
        ("uuid4", UUID4, ["123e4567-e89b-42d3-a456-426614174000"]),
        ("ipvanyaddress", IPvAnyAddress, ["10.0.0.255", "::1", "fe80::1:2:3:4:5", "1:2:3:4:5::"]),
        ("uri", AnyUrl, ["http://127.0.0.1:50051/a?b#c", "s3://a-b-c.d.org", "file:///tmp/a%20b"]),
        ("base64", Base64Bytes, ["aW5nbGU="]),
    ],
)
def test_formats(play, accepted, name, kind, usual):
    schema = {"type": "string", "format": name, "maxLength": 60}
    assert accepted(schema, list(map(dumps, usual))) == list(map(dumps, usual))
    for answer in play([{"json_schema": schema, "seed": seed} for seed in range(30)]):
        TypeAdapter(kind).validate_json(answer.text)


def test_pydantics_pattern_for_decimals(accepted):
    schema = {"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,2}0*$)"}
    texts = ["", "-", "+.", "1", "-12.5", "x"]
    valid = [dumps(text) for text in texts if re.search(schema["pattern"], text)]
    assert accepted(schema, [dumps(text) for text in texts]) == valid


def test_each_character_of_a_class_is_allowed_raw_and_escaped(accepted):
    edges = [0x80, 0x100, 0x800, 0xD800 - 2, 0x10000, 0x10400]
    letters = [chr(code) for edge in [2, 0x5B, *edges] for code in range(edge - 2, edge + 2)]
    texts = [dumps(one) for one in letters] + [json.dumps(one) for one in letters if one < "\uffff"]
    for pattern, inverts in [(r"^\p{Lu}$", False), (r"^[^\p{Lu}]$", True)]:
        valid = [t for t in texts if (unicodedata.category(json.loads(t)) == "Lu") != inverts]
        assert accepted({"pattern": pattern}, texts) == valid


def test_a_choice_that_leads_back_to_itself(accepted):
    assert accepted({"anyOf": [{"$ref": "#"}, INTEGER]}, ["1", "null"]) == ["1"]


def test_a_long_string_is_counted_in_characters(accepted):
    texts = [dumps("é\n" * 50 + "maxLength " * 8990 + more) for more in ("", "x")]
    assert accepted({"type": "string", "maxLength": 90000}, texts) == texts[:1]


def test_escapes_are_whole_and_whitespace_is_bounded(accepted):
    good = [r'["\u00e9\ud83e\udda9\/"]', '[\n  "a"\n]', '[ "a" ]']
    bad = [
        r'["\ud83e"]',
        r'["\udda9"]',
        r'["\x41"]',
        r'["\u0041"]',
        '["\n"]',
        '["</s>"]',
        '["[THINK]"]',
    ]
    bad += ['[\n\n"a"]', "[" + " " * 99 + "]", '["a"] ', '["a",]', '["a"']
    assert accepted({"type": "array", "items": {"maxLength": 9}}, good + bad) == good


def test_nested_choices_between_like_objects_go_24_deep(accepted):
    branches = [{"properties": {"left": {"$ref": "#"}, "op": {"const": op}}} for op in "+-*"]
    texts = ['{"left":' * depth + "1" + ',"op":"*"}' * depth for depth in (24, 25)]
    assert accepted({"anyOf": [*branches, INTEGER]}, texts) == texts[:1]


def inside(schema):
    return {"properties": {"a": {"items": schema}}}


REFUSALS = [
    (inside({"pattern": "(x"}), "invalid argument: json_schema: pattern at #/properties/a/items: "),
    (inside({"pattern": r"(a)\1"}), r"not supported: .*pattern at .*\\1"),
    (inside({"pattern": "(?<=ab)c"}), "not supported: .*look behind"),
    (inside({"pattern": "^[_[:alpha:]]+$"}), "not supported: .*POSIX class"),
    (inside({"pattern": "^(a|b)*a(a|b){24}$"}), "a limit was exceeded: .*pattern at"),
    (inside({"pattern": "(((a{999}){999}){999})"}), "a limit was exceeded: .*pattern at"),
    (inside({"pattern": "(" * 999}), "a limit was exceeded: .*nest"),
    (
        inside({"uniqueItems": True, "contains": {}, "maxContains": 2}),
        "not supported: .*uniqueItems",
    ),
    ({"oneOf": [INTEGER, INTEGER]}, "invalid argument: .*no value"),
    ({"items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, "invalid .*no value"),
    ({"propertyNames": {"pattern": "^[ab]$"}, "minProperties": 3}, "invalid argument: .*no value"),
    ({"not": {"$ref": "#"}}, "invalid argument: .*no value"),
    (inside({"$ref": "other.json"}), r"not supported: .*\$ref at"),
    (inside({"$ref": "#/$defs/none"}), r"invalid argument: .*\$ref at"),
    (inside({"type": "text"}), "invalid argument: .*type at"),
    (inside({"maxLength": -1}), "invalid argument: .*maxLength at"),
    (inside({"minLength": 2**30}), "a limit was exceeded: .*minLength at"),
    (inside({"required": "a"}), "invalid argument: .*required at"),
    ({"$ref": "#"}, "a limit was exceeded: .*circle"),
    ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "invalid argument: .*no value"),
    (INTEGER | {"minimum": 0.2, "maximum": 0.8}, "invalid argument: .*no value"),
    ([], "invalid argument: json_schema: a schema must be an object"),
]


def test_what_cannot_be_enforced_is_refused_by_name(play):
    answers = play([{"json_schema": schema} for schema, _ in REFUSALS], may_fail=True)
    for (schema, message), answer in zip(REFUSALS, answers, strict=True):
        assert re.match(message, answer.error or ""), (schema, answer.error)


# ---- Calls and reasoning ----


@pytest.mark.parametrize("parser", sorted({parser for parser, _ in WRITERS.values()}))
def test_forced_calls_are_read_back_whole_and_valid(play, parser):
    schemas = [{"sky": random_schema(seed), "sky2": SKY, "now": None} for seed in range(40)]
    requests = [
        {"tools": [function(name, schema) for name, schema in tools.items()], "seed": seed}
        | ({"called_tool": "sky"} if seed % 2 else {"must_call": True, "check": seed == 0})
        for seed, tools in enumerate(schemas)
    ]
    requests = json.loads(dumps(requests).replace(', "parameters": {}', ""))
    for seed, answer in enumerate(play(requests, parser)):
        assert (answer.ended, answer.text) == (True, "")
        assert [name for name, _ in answer.calls] == ["sky"] if seed % 2 else answer.calls
        for name, arguments in answer.calls:
            validator(schemas[seed][name] or {"const": {}}).validate(arguments)


@pytest.mark.parametrize("template", [OWN["markers"], *MORE], ids=lambda path: path.stem)
def test_with_the_parsers_that_a_template_chooses(play, template):
    requests = [{"tools": [function("sky", SKY)], "must_call": True}, {"json_schema": SKY}]
    requests = [
        request | {"thinking": 2, "seed": seed} for request in requests for seed in range(9)
    ]
    answers = play(requests, "auto", "auto", may_fail=True, template=template)
    if any("template refused" in (answer.error or "") for answer in answers):
        pytest.skip("the template cannot render this conversation")
    finished = [answer for answer in answers if answer.ended]  # the rest are lost in reasoning
    assert {bool(answer.calls) for answer in finished} == {True, False}
    for answer in finished:
        validator(SKY).validate(answer.calls[0][1] if answer.calls else json.loads(answer.text))


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_may_write_its_own_calls(play, name):
    parser, write = WRITERS[name]
    good = [("sky", GOOD | {"city": "Zürich 🦩"})] + [("now", {})] * (parser != "harmony")
    replies = [
        write(good),
        write([("sky", {"city": "Oslo", "days": 10})]),
        write([("now", {"x": 1})]),
    ]
    tools = [function("sky", SKY, strict=True), function("now", {"properties": {}})]
    if name == "pythonic":
        replies = [reply.replace("'", '"') for reply in replies]
    forced = play(
        [{"tools": tools, "must_call": True, "reply": reply} for reply in replies], parser
    )
    assert [answer.ended for answer in forced] == [True, False, False]
    assert forced[0].calls == good

    replies += ["No call <b>to=sky</b>, {sky} [sky] or sky(1)."]
    free = play([{"tools": tools, "reply": reply, "check": True} for reply in replies], parser)
    assert [answer.ended for answer in free] == [True, False, True, True]
    assert (free[0].calls, free[2].calls, free[3].text) == (good, [("now", {"x": 1})], replies[3])


@pytest.mark.parametrize("name, closing", [("qwen", "</parameter>\n"), ("glm", "</arg_value>\n")])
def test_a_bound_call_may_leave_a_value_unclosed(play, name, closing):
    parser, write = WRITERS[name]
    calls = [("sky", GOOD)]
    reply = write(calls).replace(closing, "", -1 if name == "qwen" else 1)
    request = {"tools": [function("sky", SKY, strict=True)], "reply": reply}
    for answer in play([request, request | {"must_call": True}], parser):
        assert (answer.ended, answer.calls) == (True, calls)


@pytest.mark.parametrize("name", WRITERS)
def test_a_strict_call_that_was_freely_begun_ends_valid(play, name):
    parser, write = WRITERS[name]
    start = write([("sky", {"city": "Oslo"})]).replace("'", '"').partition("Oslo")[0]
    request = {"tools": [function("sky", SKY, strict=True)], "reply": start, "go_on": True}
    for answer in play([request | {"seed": seed} for seed in range(4)], parser):
        validator(SKY).validate(answer.calls[0][1])


@pytest.mark.parametrize(
    "reasoning, opening, closing",
    [
        ("think", "<think>\n", "\n</think>\n\n"),
        ("mistral", "[THINK]", "[/THINK]"),
        ("harmony", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ],
)
def test_reasoning_is_free_and_the_answer_is_not(play, reasoning, opening, closing):
    closing += "<|channel|>final<|message|>" * (reasoning == "harmony")
    thought, answer = 'So {"x": [</b> 🦩', dumps({"city": "<|"})
    replies = [opening + thought + end for end in (closing + answer, closing + "Oslo", "")]
    requests = [{"json_schema": SKY, "reply": reply, "check": True} for reply in replies]
    good, *bad = play(requests, reasoning=reasoning)
    assert (good.ended, good.reasoning, good.text) == (True, thought, answer)
    assert not any(one.ended for one in bad)


def test_a_prompt_that_has_closed_the_reasoning_keeps_it_closed(play):
    request = {"json_schema": {}, "reply": "<think>So.</think>1"}
    on, off = play([request | {"thinking": 1}, request | {"thinking": 2}], reasoning="think")
    assert (on.ended, off.ended) == (True, False)


@pytest.mark.parametrize("name", ["hermes", "llama", "glm"])
def test_with_a_schema_and_tools_either_may_come(play, name):
    parser, write = WRITERS[name]
    answer = dumps({"name": "x", "note": write([("now", {})]).replace('"', "")})
    replies = [write([("now", {"any": 1})]), answer, "Hello."]
    replies += [write([("sky", {"days": 1})])]
    request = {"json_schema": {"type": "object"}}
    request["tools"] = [function("now"), function("sky", SKY, strict=True)]
    called, answered, *bad = play([request | {"reply": reply} for reply in replies], parser)
    assert (called.ended, called.calls) == (True, [("now", {"any": 1})])
    assert (answered.ended, answered.calls, answered.text) == (True, [], answer)
    assert not any(one.ended for one in bad)


@pytest.mark.parametrize("parser", ["hermes", "qwen3_xml", "mistral", "llama3_json"])
def test_a_hundred_kilobytes_of_tools(play, parser):
    schemas = {f"tool_{seed}_of_many": random_schema(seed) for seed in range(120)}
    tools = [function(name, schema, strict=True) for name, schema in schemas.items()]
    assert len(dumps(tools)) > 100_000
    forced, free = play(
        [{"tools": tools, "must_call": True}, {"tools": tools, "reply": "Hi"}], parser
    )
    assert forced.calls and free.ended
    for name, arguments in forced.calls:
        validator(schemas[name]).validate(arguments)
