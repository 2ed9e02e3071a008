"""The model sees the structure of a tool's parameters, however its template spells schemas out."""

import enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from conversations import AGAIN, OWN, tool
from rendering import every_template, make_folder, render

TEXT = {"type": "string"}


class Hue(enum.Enum):
    TEAL = "teal"
    OCHRE = "ochre"


class Place(BaseModel):
    postcode: str
    hue: Hue


class Cat(BaseModel):
    kind: Literal["feline"]
    whiskers: int


class Dog(BaseModel):
    kind: Literal["canine"]
    barks: bool


class Search(BaseModel):
    near: Place | None = Field(description="Whereabouts")
    pet: Cat | Dog = Field(discriminator="kind")


class Tree(BaseModel):
    foliage: int
    boughs: list["Tree"]


def holding(*names, **properties):
    return {"type": "object", "properties": dict.fromkeys(names, TEXT) | properties}


def offer(parameters):
    function = {"name": "find", "description": "Finds.", "parameters": parameters}
    return [{"type": "function", "function": function}]


LONG = [f"rather_long_name_{n}" for n in range(5)]
PAIR = [holding("alpha"), holding("omega")]
SHAPES = [
    (Search.model_json_schema(), "postcode teal ochre feline whiskers canine barks"),
    (Tree.model_json_schema(), "foliage boughs"),
    *((holding(p={key: PAIR}), "alpha omega") for key in ("anyOf", "oneOf", "allOf")),
    *(({"type": "object", key: PAIR}, "alpha omega") for key in ("anyOf", "oneOf", "allOf")),
    (holding(p={"anyOf": [{"type": "boolean"}, {"type": "null"}]}), "boolean null"),
    (holding(p=holding("alpha") | {"type": ["object", "null"]}), "alpha null"),
    (holding(p={"type": "array", "items": holding(*LONG)}), " ".join(LONG)),
    (holding(p={"type": "array", "items": {"anyOf": PAIR}}), "alpha omega"),
    (holding(p={"type": "array", "prefixItems": PAIR}), "alpha omega"),
    (holding(p=holding(q=holding(r={"oneOf": PAIR}))), "alpha omega"),
    (holding(p={"type": "object", "additionalProperties": PAIR[0]}), "alpha"),
    (holding(p={"type": "integer", "enum": [4711, 815]}), "4711 815"),
    (holding(p={"const": "alpha"}), "alpha"),
    (holding(p={"$ref": "#/definitions/a~1b"}) | {"definitions": {"a/b": PAIR[0]}}, "alpha"),
    (holding(description=TEXT | {"enum": ["alpha"]}, p=holding(type=PAIR[1])), "alpha omega"),
]


@pytest.fixture
def shown(tmp_path):
    def texts(template, *offers):
        cases = [{"conversation": [AGAIN], "tools": tools} for tools in offers]
        replies = render(make_folder(tmp_path), template, *cases)
        assert all("text" in reply and "SEAL" not in reply["text"] for reply in replies), replies
        return [reply["text"] for reply in replies]

    return texts


@every_template
def test_the_structure_is_shown(shown, path):
    texts = shown(path, *(offer(schema) for schema, _ in SHAPES))
    for (schema, words), text in zip(SHAPES, texts, strict=True):
        assert all(word.lower() in text.lower() for word in words.split()), (schema, text)
        assert 'type:<|"|><|"|>' not in text, (schema, text)


@pytest.mark.parametrize("name", ["like_gemma4", "schemas"])
def test_a_reference_is_shown_as_if_it_were_written_out(shown, name):
    inner = holding("alpha", hue=TEXT | {"enum": ["teal"]}) | {"required": ["alpha"]}
    forms = [inner, {"$ref": "#/$defs/A"}, {"allOf": [{"$ref": "#/$defs/B"}]}]
    definitions = {"$defs": {"A": inner, "B": {"$ref": "#/$defs/A"}}}
    direct, *others = shown(OWN[name], *(offer(holding(p=form) | definitions) for form in forms))
    assert others == [direct] * 2 and "JSON Schema" not in direct


@every_template
def test_references_that_multiply_loop_or_dangle_are_bounded(shown, path):
    def to(number):
        return {"$ref": f"#/$defs/D{number}"}

    doubling = {f"D{n}": holding(a=to(n + 1), b=to(n + 1)) for n in range(60)}
    chain = {f"D{n}": to(n + 1) for n in range(60)}
    rings = {"D0": holding(a=to(1), b={"$ref": "#"}), "D1": {"anyOf": [to(0), to(60), to(99)]}}
    nest = {f"D{n}": holding(a=to(n + 1)) for n in range(60)}
    (usual,) = shown(path, offer(holding()))
    for definitions in doubling, chain, nest, rings:
        schema = holding(p=to(0)) | {"$defs": definitions | {"D60": holding("omega")}}
        (text,) = shown(path, offer(schema))
        assert "omega" in text and len(text) < len(usual) + 10 * len(str(schema))


def test_only_the_parameter_that_would_be_lost_changes(shown):
    kept = tool("kept", "", a=holding("b", c={"type": "array", "items": TEXT}))
    alone, both = shown(OWN["like_gemma4"], [kept], [kept, *offer(Search.model_json_schema())])
    assert "JSON Schema" not in alone and both.startswith(alone.partition("<tool|>")[0])
