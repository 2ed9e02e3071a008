"""Counts the schemas that a running server accepts, and judges its answers with jsonschema."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import openai
from jsonschema.validators import validator_for


def outcomes(client: openai.OpenAI, schema: Any) -> list[str]:
    try:
        reply = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "Give an example, in JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}},
            max_tokens=1500,
            n=3,
            seed=1,
            temperature=1,
            top_p=1,
        )
    except openai.BadRequestError:
        return ["refused"]
    kind = validator_for(schema)
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER)
    texts = [each.message.content or "" for each in reply.choices if each.finish_reason == "stop"]
    verdicts = ["valid" if validator.is_valid(json.loads(text)) else "invalid" for text in texts]
    return ["accepted", *verdicts, *["unfinished"] * (len(reply.choices) - len(texts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a schema in each")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    arguments = parser.parse_args()
    client = openai.OpenAI(base_url=arguments.url, api_key="none")
    counts: Counter[str] = Counter()
    for file in arguments.files:
        found = outcomes(client, json.loads(file.read_bytes()))
        counts.update(found)
        if {"refused", "invalid"} & set(found):
            print(file, *found)
    print(dict(counts))


if __name__ == "__main__":
    main()
