"""Seeded random schemas: tidy ones, of which running it prints 300, and tangled ones."""

import json
import random

ZOD_DATE = (
    r"(?:(?:\d\d[2468][048]|\d\d[13579][26]|\d\d0[48]|[02468][048]00|[13579][26]00)-02-29|\d{4}-"
    r"(?:(?:0[13578]|1[02])-(?:0[1-9]|[12]\d|3[01])|(?:0[469]|11)-(?:0[1-9]|[12]\d|30)|(?:02)-"
    r"(?:0[1-9]|1\d|2[0-8])))"
)
ZOD = {
    "email": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$",
    "uuid": r"^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[1-8][0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-"
    r"[0-9a-fA-F]{12}|00000000-0000-0000-0000-000000000000)$",
    "date-time": rf"^{ZOD_DATE}T(?:(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?:Z))$",
}
PATTERNS = [
    r"^[A-Z]{2}-[0-9]{3}$",
    r"^[a-z]+(_[a-z]+)*$",
    r"^#[0-9a-f]{6}$",
    r"^\+?\d{3,9}$",
    r"^(red|green|blue)( [é-ü]{1,3})?$",
    r"^\S+ \S+$",
    r"ab|c\\d",
    r"^(?!x)[w-z\"]{2,8}$",
]
FORMATS = ["date", "time", "date-time", "uuid", "ipv4", "ipv6", "email"]
NAMES = ["name", "id", "kind", "value", "first name", "größe", 'say "hi"', "a/b", "x", "items"]
VALUES = ["cat", "émeu", "", "a\nb", "1", "null", 0, 17, -2.5, True, None, [1, "x"], {"k": [None]}]


def string(dice):
    least = dice.choice([0, 0, 1, 3, 8])
    bounded = {"type": "string", "minLength": least, "maxLength": least + dice.randint(1, 40)}
    name = dice.choice(FORMATS)
    formatted = {"type": "string", "format": name, "maxLength": 45}
    if name in ZOD and dice.random() < 0.5:
        formatted["pattern"] = ZOD[name]
    patterned = {
        "type": "string",
        "pattern": dice.choice(PATTERNS),
        "maxLength": dice.randint(7, 20),
    }
    return dice.choice([bounded, bounded, bounded, patterned, formatted])


def number(dice):
    kind = dice.choice(["integer", "number"])
    low = dice.choice([0, 1, -40, 1900, -(2**53) + 1, 0.25, -7.125])
    made = {"type": kind}
    if dice.random() < 0.6:
        made[dice.choice(["minimum", "exclusiveMinimum"])] = low
    if dice.random() < 0.6:
        made[dice.choice(["maximum", "exclusiveMaximum"])] = low + dice.choice([9, 30, 99999])
    if dice.random() < 0.2:
        made["multipleOf"] = dice.choice([2, 7, 0.5])
    return made


def array(dice, depth):
    least = dice.choice([0, 0, 1, 2])
    made = {"type": "array", "minItems": least, "maxItems": least + dice.randint(0, 2)}
    if dice.random() < 0.3:
        made["prefixItems"] = [value(dice, depth - 1) for _ in range(dice.randint(1, 3))]
    return made | {"items": value(dice, depth - 1)}


def record(dice, depth):
    names = dice.sample(NAMES, dice.randint(1, 5))
    made = {"type": "object", "properties": {name: value(dice, depth - 1) for name in names}}
    made["required"] = [name for name in names if dice.random() < 0.7]
    others = {
        "additionalProperties": number(dice),
        "propertyNames": {"maxLength": 12},
        "maxProperties": len(names) + 1,
    }
    return made | dice.choice([{}, {}, {"additionalProperties": False}, others])


def tagged(tag, schema):
    return {
        "type": "object",
        "properties": {"tag": {"const": tag}, "of": schema},
        "required": ["tag"],
    }


def value(dice, depth):
    def inner():
        return value(dice, depth - 1)

    leaves = [
        lambda: string(dice),
        lambda: string(dice),
        lambda: number(dice),
        lambda: {"type": dice.choice(["boolean", ["boolean", "null"]])},
        lambda: {"enum": dice.sample(VALUES, dice.randint(1, 4))},
    ]
    branches = [
        lambda: array(dice, depth),
        lambda: record(dice, depth),
        lambda: {"anyOf": [inner(), dice.choice([inner(), {"type": "null"}])]},
        lambda: {"oneOf": [tagged("a", inner()), tagged("b", inner())]},
        lambda: {"allOf": [inner(), {"maxLength": 50}]},
        lambda: {"$ref": "#/$defs/chain"},
    ]
    return dice.choice(leaves + branches if depth > 0 else leaves)()


def random_schema(seed):
    dice = random.Random(seed)
    link = {"anyOf": [{"$ref": "#/$defs/chain"}, {"type": "null"}]}
    chain = {"type": "object", "properties": {"here": value(dice, 0), "next": link}}
    return record(dice, 3) | {"$defs": {"chain": chain | {"required": ["here"]}}}


# ---- Tangled schemas, whose keywords overlap and contradict each other ----

DRAFTS = [
    "http://json-schema.org/draft-04/schema#",
    "http://json-schema.org/draft-07/schema#",
    "https://json-schema.org/draft/2019-09/schema",
    "https://json-schema.org/draft/2020-12/schema",
]
SMALL = [None, True, False, 0, 1, 2, 1.5, "", "a", "ab", "é", [], [1], [1, "a"], {}, {"a": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def tangle(dice, depth, draft, may_refer=True):
    def inner():
        return tangle(dice, depth - 1, draft, may_refer)

    def several():
        return [inner() for _ in range(dice.randint(2, 3))]

    def keys():
        return dice.sample("abc", dice.randint(1, 2))

    def count(*names):
        return {dice.choice(names): dice.randint(0, 3)}

    def bound():
        name, at = dice.choice(["minimum", "maximum"]), dice.choice([0, 1, 2, 1.5])
        strict = f"exclusive{name.title()}"
        return dice.choice([{name: at}, {name: at, strict: True} if draft == 0 else {strict: at}])

    patterns = ["^a", "b$", r"^\w+$", r"\d", "^.?$", r"\ba", "(?i)^A"]
    leaves = [
        lambda: {"type": dice.choice(TYPES)},
        lambda: {"type": dice.sample(TYPES, 3)},
        lambda: {"enum": dice.sample(SMALL, dice.randint(1, 6))},
        lambda: {"const": dice.choice(SMALL)},
        bound,
        lambda: {"multipleOf": dice.choice([2, 3, 0.5])},
        lambda: count("minLength", "maxLength"),
        lambda: count("minItems", "maxItems"),
        lambda: count("minProperties", "maxProperties"),
        lambda: {"pattern": dice.choice(patterns)},
        lambda: {"required": keys()},
        lambda: {"uniqueItems": True},
        lambda: {dice.choice(["dependencies", "dependentRequired"]): {keys()[0]: keys()}},
        lambda: {"$ref": "#/definitions/shared"} if may_refer else {},
    ]
    branches = [
        lambda: {"properties": {key: inner() for key in keys()}},
        lambda: {"properties": {key: inner() for key in keys()}, "required": keys()},
        lambda: {"patternProperties": {dice.choice(patterns): inner()}},
        lambda: {"additionalProperties": dice.choice([False, inner()])},
        lambda: {"unevaluatedProperties": dice.choice([False, inner()])},
        lambda: {"propertyNames": inner()},
        lambda: {dice.choice(["dependencies", "dependentSchemas"]): {keys()[0]: inner()}},
        lambda: {"items": inner()},
        lambda: {"items": inner(), "uniqueItems": True} | count("minItems"),
        lambda: {"prefixItems" if draft == 3 else "items": several()},
        lambda: {"unevaluatedItems": dice.choice([False, inner()])},
        lambda: {"contains": inner()} | dice.choice([{}, count("minContains", "maxContains")]),
        lambda: {dice.choice(["allOf", "anyOf"]): several()},
        lambda: {"oneOf": several()},
        lambda: {"oneOf": several()},
        lambda: {"not": inner()},
        lambda: {"not": inner()},
        lambda: {"if": inner(), "then": inner()} | dice.choice([{}, {"else": inner()}]),
    ]
    made = {}
    for _ in range(dice.randint(1, 3 if depth else 2)):
        made |= dice.choice(leaves + branches if depth else leaves)()
    return made


def tangled_schema(seed):
    dice = random.Random(seed)
    draft = dice.choice([0, 1, 2, 3, 3, 3])
    shared = tangle(dice, 1, draft, may_refer=False)
    made = tangle(dice, dice.randint(1, 3), draft)
    return made | {"$schema": DRAFTS[draft], "definitions": {"shared": shared}}


if __name__ == "__main__":
    for seed in range(300):
        print(json.dumps(random_schema(seed)))
