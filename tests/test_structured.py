"""Schemas and forced calls through the C API, with models that run."""

import json

import pytest
from jsonschema import Draft202012Validator

from checkpoints import mlx_copy, tiny
from library import Refused, library, user_says
from puppets import asked, puppet
from schemas import random_schema
from support import driver, output, real_model

REASONED = {
    "type": "object",
    "properties": {"why": {"type": "string", "maxLength": 20}, "answer": {"enum": [4, 5]}},
    "required": ["answer", "why"],
}
CITY = {"properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}


def tools(**more):
    functions = [{"name": "now"}, {"name": "sky", "parameters": CITY} | more]
    return json.dumps([{"type": "function", "function": one} for one in functions])


def calls(reply):
    assert all(event.call_is_whole for event in reply.of("call_end"))
    pieces = [(event.call_index, event.text) for event in reply.of("arguments")]
    return [
        (call.text, json.loads("".join(text for at, text in pieces if at == call.call_index)))
        for call in reply.of("call")
    ]


def held_to(schemas, **options):
    return [
        {"json_schema": json.dumps(schema), "seed": seed, "temperature": 1} | options
        for seed, schema in enumerate(schemas)
    ]


def share_that_finish(schemas, replies):
    """Each of those must be valid."""
    finished = [pair for pair in zip(schemas, replies, strict=True) if pair[1].finish == "end"]
    for schema, reply in finished:
        checker = Draft202012Validator.FORMAT_CHECKER
        Draft202012Validator(schema, format_checker=checker).validate(json.loads(reply.text))
    assert {reply.finish for reply in replies} <= {"end", "length"}
    return len(finished) / len(schemas)


@pytest.mark.slow
def test_random_weights_finish_random_schemas():
    schemas = [random_schema(seed) for seed in range(300)]
    work = held_to(schemas, tokens=[1, 2, 3], max_tokens=1000)
    with library(tiny(), max_model_len=1024, threads=1) as api:
        replies = api.together(work[:150]) + api.together(work[150:])
    assert share_that_finish(schemas, replies) >= 0.95


@pytest.mark.parametrize("source", [pytest.param("ngram", marks=pytest.mark.threads), "model"])
def test_batches_and_drafts_change_no_token(source):
    row = {"properties": {"some long name": {"enum": ["left", "right"]}, "n": {"maximum": 99}}}
    table = {"items": row | {"required": ["some long name"]}, "minItems": 5, "maxItems": 6}
    names = {"enum": [f"some long name {n}" for n in range(6)]}
    schemas = [table, table, *map(random_schema, range(4))]
    schemas.append({"items": names, "uniqueItems": True, "minItems": 6})
    schemas.append({"propertyNames": {"pattern": "^long name [a-f]$"}, "minProperties": 6})
    schemas[-1]["additionalProperties"] = {"const": 1}
    work = held_to(schemas, tokens=[1, 2, 3], max_tokens=200, top_logprobs=2)
    work[0]["temperature"] = 0
    work[2] |= {"top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2, "prompt_logprobs": True}
    work.append({"tokens": [1, 2, 3], "max_tokens": 50, "seed": 1})

    def results(replies):
        return [[(e.kind, e.token, e.logprob, e.text) for e in reply.events] for reply in replies]

    options = {"max_model_len": 256, "threads": 2}
    with library(tiny(), no_speculation=True, **options) as api:
        expected = results(api.complete(**one) for one in work)
        assert share_that_finish(schemas[-2:], api.together(work[-3:-1])) == 1
    if source == "model":
        options["draft_model"] = mlx_copy(tiny(), bits=8)
    with library(tiny(), **options) as api:
        assert results(api.complete(**one) for one in work) == expected
        assert results(api.together(work)) == expected
        stats = api.stats()
        assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.threads
def test_one_grammar_serves_many_requests():
    results = {}
    for line in output(driver("sharing_driver"), tiny()).split("\0"):
        name, _, result = line.partition("\t")
        results.setdefault(name, []).append(result)
    assert results["shared"] == results["alone"]
    assert {int(text) for text in results["shared"]} < set(range(1, 10))
    assert len(set(results["shared"])) > 1
    assert results["empty"] == [""]
    assert [text.startswith("grammar: it was made for") for text in results["misused"]] == [
        True
    ] * 3
    assert int(results["counted"][0]) < 1_000_000
    assert results["costly"] == ["cancelled"]


@pytest.fixture(scope="module")
def scripted():
    call = '<tool_call>\n{"name": "%s", "arguments": {"%s": "Paris"}}\n</tool_call>'
    replies = {
        asked("Add"): '<think>\nTwo {and} two.\n</think>\n\n{"answer": 4, "why": "sums"}',
        asked("Muse"): "<think>\n" + "la " * 20,
        asked("Muse", thinking=False): "<think>\nAgain.",
        asked("Sky"): "Let me see.\n" + call % ("sky", "city"),
        asked("Now"): call % ("now", "zone"),
        asked("Hello"): "Hello to you.",
    }
    with library(puppet(replies)) as api:
        yield api


def test_reasoning_is_free_and_keys_come_in_the_schemas_order(scripted):
    reply = scripted.chat("Add", json_schema=json.dumps(REASONED), temperature=0)
    assert (reply.finish, reply.reasoning) == ("end", "Two {and} two.")
    assert list(json.loads(reply.text)) == ["why", "answer"]


def test_the_answer_after_a_spent_budget_is_bound(scripted):
    reply = scripted.chat("Muse", json_schema=json.dumps(REASONED), thinking_budget=30, seed=1)
    assert reply.reasoning.startswith("la la")
    assert share_that_finish([REASONED], [reply]) == 1
    reply = scripted.chat(
        "Muse", tools=tools(), called_tool="now", max_calls=-1, thinking_budget=30, seed=1
    )
    assert (reply.finish, calls(reply)) == ("calls", [("now", {})])


def test_a_greeting_is_answered_with_a_call(scripted):
    ask = {"tools": tools(), "temperature": 0, "thinking_budget": 9}
    reply = scripted.chat("Hello", must_call=True, max_calls=1, **ask)
    assert (reply.finish, reply.text, len(calls(reply))) == ("calls", "", 1)
    reply = scripted.chat("Hello", called_tool="sky", max_calls=-1, **ask)
    assert calls(reply) in ([("sky", {"city": "Oslo"})], [("sky", {"city": "Zürich"})])


def test_only_strict_tools_are_held_to_their_schemas(scripted):
    def ask(question, **more):
        return scripted.chat(question, tools=tools(**more), max_calls=1, temperature=0)

    assert calls(ask("Sky")) == [("sky", {"city": "Paris"})]
    strict = ask("Sky", strict=True)
    assert (strict.text, calls(strict)[0][1]["city"] in ("Oslo", "Zürich")) == ("Let me see.", True)
    assert calls(ask("Now", strict=True)) == [("now", {"zone": "Paris"})]
    assert ask("Hello", strict=True).text == "Hello to you."


def test_a_bias_that_leaves_no_token_is_an_error(scripted):
    ban = [[ord(letter), "-inf"] for letter in "t \n"]
    (reply,) = scripted.together(
        [{"tokens": [1], "json_schema": '{"const": true}', "logit_bias": ban}]
    )
    assert (reply.finish, reply.tokens) == ("error", [])
    assert "logit_bias" in reply.last.error


def test_a_stop_token_ends_a_bound_answer_only_once_it_is_whole(scripted):
    ask = {"tokens": [1], "stop_tokens": [ord("!")], "logit_bias": [[ord("!"), 100]], "seed": 1}
    text, digits = scripted.together(
        [ask | {"json_schema": '{"type": "string", "maxLength": 5}'}, ask | {"regex": r"\d{3,9}"}]
    )
    assert (text.finish, digits.finish, len(digits.text)) == ("end", "end", 3)
    assert "!" not in json.loads(text.text)


BEGUN = json.dumps([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}])
BAD_TOOLS = tools(strict=True, parameters={"properties": {"a": {"pattern": "(x"}}})


@pytest.mark.parametrize(
    "options, message",
    [
        ({"json_schema": "{"}, "json_schema: "),
        ({"json_schema": "{}", "embed": True}, "embed"),
        ({"json_schema": "{}", "messages": BEGUN, "continue_final_message": True}, "begun"),
        ({"must_call": True, "max_calls": 1}, "must_call: there are no tools"),
        ({"must_call": True, "tools": tools()}, "must_call: .*max_calls"),
        ({"called_tool": "sea", "tools": tools(), "max_calls": 1}, "called_tool: no tool"),
        ({"tools": BAD_TOOLS, "max_calls": 1}, "tools: sky: pattern at #/properties/a: "),
    ],
)
def test_refusals(scripted, options, message):
    with pytest.raises(Refused, match=message):
        scripted.generate(**{"messages": user_says("Hi")} | options)


@pytest.mark.slow
def test_a_real_model():
    schemas = [random_schema(seed) for seed in range(4)]
    with library(real_model(), max_model_len=1024, threads=1) as api:
        question = api.tokenize(text="An example, in JSON:\n").tokens
        replies = api.together(held_to(schemas, tokens=question, max_tokens=60))
        assert share_that_finish(schemas, replies) > 0
        city = {
            "properties": {"city": {"type": "string", "maxLength": 90000}},
            "required": ["city"],
        }
        reply = api.chat(
            "What is the capital of France?", json_schema=json.dumps(city), temperature=0
        )
        assert json.loads(reply.text) == {"city": "Paris"}
        reply = api.chat("Hello!", tools=tools(), called_tool="sky", max_calls=-1, temperature=0)
        assert (reply.finish, [name for name, _ in calls(reply)]) == ("calls", ["sky"])
