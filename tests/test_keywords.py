"""Keywords that overlap, unique keys and items, tools that are not strict, and regex."""

import json
import re

import pytest

import grammars
from call_formats import WRITERS, dumps
from grammars import function, loads, validator
from schemas import DRAFTS, tangled_schema

folder, play, accepted = grammars.folder, grammars.play, grammars.accepted

PARSERS = ["hermes", "pythonic", "gemma4", "qwen3_coder", "glm45"]  # a notation or two each
BOOLEAN = {"type": "boolean"}


@pytest.mark.parametrize(
    "seeds", [range(150), pytest.param(range(150, 1000), marks=pytest.mark.slow)], ids=str
)
def test_walks_through_tangled_schemas_are_valid(play, seeds):
    schemas = [tangled_schema(seed) for seed in seeds for _ in range(2)]
    requests = [{"json_schema": s, "seed": at, "check": at < 10} for at, s in enumerate(schemas)]
    finished = 0
    for schema, answer in zip(schemas, play(requests, may_fail=True), strict=True):
        assert re.search("^$|no value|uniqueItems at", answer.error or ""), schema
        assert not answer.ended or validator(schema).is_valid(loads(answer.text)), (
            schema,
            answer.text,
        )
        finished += bool(answer.ended)
    assert finished > 0.75 * len(schemas)


def test_a_long_chain_of_conditions_keeps_every_case(accepted):
    kinds = [f"kind {n}" for n in range(40)]
    schema = {"properties": {"kind": {"enum": kinds}, "size": {"type": "integer"}}}
    schema["required"] = ["kind", "size"]
    schema["allOf"] = [
        {
            "if": {"properties": {"kind": {"const": kind}}},
            "then": {"properties": {"size": {"const": n}}},
        }
        for n, kind in enumerate(kinds)
    ]
    texts = [dumps({"kind": kinds[n], "size": size}) for n in (0, 20, 39) for size in (n, n + 1)]
    assert accepted(schema, texts) == texts[::2]


def test_a_long_list_of_constants_in_one_of(accepted):
    schema = {"oneOf": [{"const": f"zone {n % 1999}", "title": "A zone"} for n in range(2000)]}
    assert accepted(schema, ['"zone 1998"', '"zone 0"']) == ['"zone 1998"']


def test_many_patterns_and_dependencies(play):
    names = [f"m{n}" for n in range(24)]
    schema = {"properties": dict.fromkeys(names, BOOLEAN), "additionalProperties": False}
    schema["dependentRequired"] = {
        name: [other] for name, other in zip(names[::2], names[1::2], strict=True)
    }
    schema["patternProperties"] = {f"^{letter}_": {"const": letter} for letter in "abcdefghijkl"}
    for answer in play([{"json_schema": schema, "seed": seed} for seed in range(3)]):
        validator(schema).validate(loads(answer.text))


@pytest.mark.parametrize("name", ["regex", "json-pointer", "relative-json-pointer"])
def test_further_formats(play, name):
    schema = {"type": "string", "format": name, "maxLength": 30}
    for answer in play([{"json_schema": schema, "seed": seed} for seed in range(60)]):
        validator(schema).validate(loads(answer.text))


@pytest.mark.parametrize("parser", PARSERS)
def test_a_branch_with_no_type_is_read_back_as_it_was_written(play, parser):
    either = {
        "anyOf": [{"type": "string", "maxLength": 1}, {"minimum": 100, "not": {"type": "string"}}]
    }
    schema = {"properties": {"x": either}, "required": ["x"]}
    request = {"tools": [function("f", schema, strict=True)], "called_tool": "f"}
    for answer in play([request | {"seed": seed} for seed in range(12)], parser):
        validator(schema).validate(answer.calls[0][1])


def draft_7(**keywords):
    return {"$schema": DRAFTS[1], "definitions": {"n": {"type": "integer"}}} | keywords


def test_keywords_beside_an_old_ref_are_enforced_but_never_relied_on(accepted):
    small, texts = {"$ref": "#/definitions/n", "maximum": 5}, ["3", "7", "null"]
    assert accepted(draft_7(allOf=[small]), texts) == ["3"]
    assert accepted(draft_7(**{"not": small}), texts) == ["null"]
    assert accepted(draft_7(oneOf=[small, {"enum": [7, None]}]), texts) == ["3", "null"]


@pytest.mark.parametrize("siblings", [{"type": "string"}, {"enum": ["a"]}, {"maxLength": "9"}])
def test_keywords_beside_an_old_ref_give_way_if_they_leave_no_value(accepted, play, siblings):
    schema = draft_7(properties={"a": {"$ref": "#/definitions/n"} | siblings}, required=["a"])
    values = [{"a": 7}, {"a": "a"}]
    assert accepted(schema, [dumps(value) for value in values]) == [dumps(values[0])]
    request = {"tools": [function("f", schema)], "must_call": True}
    answers = play([request | {"reply": WRITERS["hermes"][1]([("f", one)])} for one in values])
    assert [answer.ended for answer in answers] == [True, False]


@pytest.mark.parametrize("draft", DRAFTS[2:])
@pytest.mark.parametrize("keyword", ["additionalProperties", "unevaluatedProperties"])
def test_members_count_as_evaluated_where_jsonschema_agrees(accepted, draft, keyword):
    schema = {"$schema": draft, "allOf": [{keyword: {"type": "integer"}}]}
    schema |= {"properties": {"a": {}}, "unevaluatedProperties": {"maximum": 5}}
    texts = ['{"a":7}', '{"b":3}', '{"b":7}', '{"b":null}']
    valid = [text for text in texts if validator(schema).is_valid(json.loads(text))]
    assert accepted(schema, texts) == valid


def test_a_multiple_is_still_one_when_it_is_read(accepted):
    schema, large = {"type": "number", "multipleOf": 3}, 2**53 + 1
    texts = ["6.0", f"{large}", f"{large}.0", f"-{large}.0"]
    valid = [text for text in texts if validator(schema).is_valid(json.loads(text))]
    assert accepted(schema, texts) == valid == texts[:2]


def test_multiples_are_exact_decimals(accepted):
    """As the specification has it; in doubles, 19.99 / 0.01 is not whole."""
    assert accepted({"multipleOf": 0.01}, ["19.99", "19.995"]) == ["19.99"]


# ---- Repeats ----


def test_no_key_comes_twice_however_it_is_spelt(accepted):
    good = ['{"a":1,"ab":2,"":3}', '{"a":{"a":1},"b":[{"a":1},{"a":1}]}', r'{"é":1,"\u00e8":2}']
    bad = ['{"a":1,"a":2}', '{"":1, "b":2,\n"":3}', '{"x":[{"a":1,"a":1}]}', r'{"\/":1,"/":2}']
    bad += [r'{"é":1,"\u00E9":2}', r'{"\ud83e\udda9":1,"🦩":2}', r'{"\n":1,"\u000a":2}']
    assert accepted({"type": "object"}, good + bad, check=True) == good


def test_items_are_compared_as_values(accepted):
    texts = ['["a","ab","b"]', '["a","a"]', r'["é", "\u00e9"]', '[1,"1",true,[1],10]', "[1,1]"]
    texts += ["[1,1.0]", "[100,1e2]", "[0,-0.0]", "[0.1,0.10000000000000001]", "[null,null]"]
    texts += ["[[1,2],[2,1],[1,1],[],{}]", "[[1,2],[ 1, 2.0 ]]", "[[[]],[],[[],[]]]", "[{},{}]"]
    texts += ['[{"a":1,"b":2},{"a":2,"b":1},{"a":1}]', '[{"a":1,"b":[2]},{"b":[2],"a":1}]']
    schema = {"type": "array", "uniqueItems": True}
    valid = [text for text in texts if validator(schema).is_valid(json.loads(text))]
    assert accepted(schema, texts, check=True) == valid


def test_only_the_branch_that_asks_is_kept_from_repeats(accepted):
    schema = {"anyOf": [{"items": BOOLEAN, "uniqueItems": True}, {"items": BOOLEAN, "minItems": 3}]}
    texts = ["[true,true,true]", "[true,false]", "[true,true]"]
    assert accepted(schema, texts, check=True) == texts[:2]


def test_an_item_that_could_go_on_for_ever_is_seen_to_be_new(accepted):
    schema = {"items": {"items": {"enum": [1, 2]}, "contains": {"const": 2}}, "uniqueItems": True}
    assert accepted(schema, ["[[1,2],[1,1,2]]", "[[1,2],[1,2]]"]) == ["[[1,2],[1,1,2]]"]


def set_of(items, count, **more):
    return {"type": "array", "items": items, "uniqueItems": True, "minItems": count} | more


FLAGS = {"properties": {"a": BOOLEAN, "b": BOOLEAN}, "required": ["a"]}
AB = {"propertyNames": {"pattern": "^(a|ab|b)$"}, "additionalProperties": {"const": 1}}
SCARCE = [
    set_of({"type": "string", "pattern": "^[aé]{1,2}$"}, 6),
    set_of({"type": "integer", "minimum": 8, "maximum": 19}, 12),
    set_of({"type": "number", "minimum": 0, "maximum": 1, "multipleOf": 0.25}, 5),
    set_of({"enum": [f"colour {n}" for n in range(20)]}, 20),
    set_of({"anyOf": [{"const": "a"}, {"type": "null"}, BOOLEAN]}, 4),
    set_of(FLAGS, 6),
    set_of({"items": BOOLEAN, "minItems": 2, "maxItems": 2}, 4),
    set_of(set_of(BOOLEAN, 1), 2),
    set_of(AB | {"minProperties": 3}, 1),
    set_of({"enum": [1, 2, 3]}, 2, contains={"const": 3}, maxItems=2),
    set_of(BOOLEAN, 2, prefixItems=[{"const": 1}, BOOLEAN]),
    AB | {"minProperties": 3},
    AB,
]


@pytest.mark.parametrize("parser", PARSERS)
def test_values_that_run_out_lead_to_no_dead_end(play, parser):
    """The driver fails at a mask with no token, and at one that differs from its steps."""
    schemas = [{"properties": {"x": one}, "required": ["x"]} for one in SCARCE] + SCARCE[-2:]
    cases = [(schema, seed) for schema in schemas for seed in range(4)]
    requests = [
        {
            "tools": [function("f", schema, strict=True)],
            "called_tool": "f",
            "seed": seed,
            "check": seed == 0,
        }
        for schema, seed in cases
    ]
    for (schema, _), answer in zip(cases, play(requests, parser), strict=True):
        validator(schema).validate(answer.calls[0][1])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("forced", [False, True])
def test_no_call_repeats_a_key_or_an_item(play, name, forced):
    parser, write = WRITERS[name]
    schema = {"properties": {"tags": set_of({}, 0)}, "additionalProperties": True}
    arguments = {"tags": ["t1", "t2"], "k1": 1, "k2": {"k1": 1, "k3": 2}}
    good = write([("f", arguments)] * (1 if parser == "harmony" else 2)).replace("'", '"')
    replies = [good, *(good.replace(word, f"{word[0]}1") for word in ("t2", "k2", "k3"))]
    request = {"tools": [function("f", schema, strict=True)], "must_call": forced}
    answers = play([request | {"reply": reply} for reply in replies], parser)
    assert [answer.ended for answer in answers] == [True, False, False, False]
    assert answers[0].calls[-1] == ("f", arguments)


# ---- Tools that are not strict ----

UNENFORCEABLE = [
    {"$ref": "https://example.org/other.json"},
    {"$ref": "#/$defs/none"},
    {"$ref": "#/properties/odd"},
    {"type": "string", "pattern": r"(a)\1"},
    {"type": "string", "pattern": "(unclosed"},
    {"type": "string", "pattern": "^(a|b)*a(a|b){24}$"},
    {"type": "string", "minLength": 2**30},
    {"type": "string", "format": "date", "pattern": "^x"},
    {"type": "text", "maxLength": "9"},
    {"type": "number", "multipleOf": 0},
    {"oneOf": [{"type": "string"}, {"patternProperties": {"(?>a)": {}}}], "required": "a"},
    "string",
]


@pytest.mark.parametrize("name", ["hermes", "glm"])
def test_a_forced_call_is_held_to_what_can_be_enforced(play, name):
    rest = {
        "properties": {"n": {"enum": [4, 5]}, "tags": set_of(BOOLEAN, 2)},
        "required": ["n", "tags"],
    }
    schemas = [
        {"properties": rest["properties"] | {"odd": odd}, "required": ["n", "tags", "odd"]}
        for odd in UNENFORCEABLE
    ]
    parser, write = WRITERS[name]
    for odd, schema in zip(UNENFORCEABLE, schemas, strict=True):
        good = {"n": 4, "tags": [True, False], "odd": 1 if "multipleOf" in odd else "a"}
        calls = [
            good,
            good | {"n": 6},
            good | {"tags": [True, True]},
            {"n": 4, "tags": [True, False]},
        ]
        request = {"tools": [function("f", schema)], "called_tool": "f"}
        answers = play([request | {"reply": write([("f", one)])} for one in calls], parser)
        assert [answer.ended for answer in answers] == [True, False, False, False], odd
    strict = [{"tools": [function("f", s, strict=True)], "must_call": True} for s in schemas]
    assert all(answer.error for answer in play(strict, parser, may_fail=True))


def test_a_forced_call_whose_schema_is_none_takes_any_object(play):
    schemas = [{"type": "string"}, {"not": {}}, {"$ref": "#"}, {"required": 1}]
    requests = [{"tools": [function("f", schema)], "must_call": True} for schema in schemas]
    reply = WRITERS["hermes"][1]([("f", {"x": 1})])
    assert all(answer.ended for answer in play([one | {"reply": reply} for one in requests]))


def test_branches_that_overlap_force_no_stray_member_on_a_loose_tool(play):
    schema = {"oneOf": [{"properties": {"a": BOOLEAN}}, {"properties": {"b": BOOLEAN}}]}
    request = {"tools": [function("f", schema)], "must_call": True}
    (answer,) = play([request | {"reply": WRITERS["hermes"][1]([("f", {"a": True})])}])
    assert answer.ended


# ---- regex ----


@pytest.mark.parametrize("reasoning", [None, "think", "harmony"])
def test_the_whole_text_matches_a_regex(play, reasoning):
    patterns = [r"yes|no", r'\s?"[a-c\\]{2,30}"\s?', r"[<{].{0,9}", r"(?i)é+\b|\d"]
    cases = [(pattern, seed) for pattern in patterns for seed in range(15)]
    requests = [{"regex": pattern, "seed": seed, "thinking": 2} for pattern, seed in cases]
    answers = play(requests, reasoning=reasoning)
    assert (
        sum(answer.ended for answer in answers) > len(cases) / 4
    )  # the rest are lost in reasoning
    for (pattern, _), answer in zip(cases, answers, strict=True):
        assert not answer.ended or re.fullmatch(pattern, answer.text)


def test_a_regex_holds_after_reasoning(play):
    replies = ["<think>Hm.</think>\n\nno", "no", "<think>Hm.</think>maybe", " no", "nono"]
    answers = play([{"regex": "yes|no", "reply": reply} for reply in replies], reasoning="think")
    assert [answer.text for answer in answers if answer.ended] == ["no", "no"]


def test_a_bad_regex_is_refused(play):
    requests = [{"regex": "a)|(b"}, {"regex": "a^"}, {"regex": "a", "json_schema": {}}]
    broken, empty, both = (answer.error for answer in play(requests, may_fail=True))
    assert broken.startswith("invalid argument: regex: the expression has a )")
    assert empty.startswith("invalid argument: regex: it matches no text")
    assert "not both" in both
