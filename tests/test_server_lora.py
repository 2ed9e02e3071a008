"""A request's model picks an adapter, through the official SDKs and in the Python package."""

import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest

from adapters import kept, plain_adapter
from checkpoints import tiny
from families import MODELS
from forward import IDS, log_softmax, logits
from serving import TEXT, serve, until, user
from support import BUILD, INGLE, attempt

NAMES = ["base", "sql", "Chat"]
CPU_TOLERANCE = 0.02  # on one token's log-probability, with the cache in f16


def base():
    """It has pages and recurrent states."""
    return tiny(**MODELS["qwen3_5_text"])


def adapter(rank):
    return kept("plain", (base().name, rank), lambda to: plain_adapter(base(), to, rank, rank))


def adapters():
    return {"sql": adapter(4), "Chat": adapter(9)}


def truth(name):
    """The log-probability of each of IDS after the first."""
    rows = logits(base(), lora=adapters()[name]) if name in adapters() else logits(base())
    return log_softmax(rows)[np.arange(len(IDS) - 1), IDS[1:]]


def serve_all(*flags):
    named = [word for pair in adapters().items() for word in ["--lora", "{}={}".format(*pair)]]
    return serve(base(), "--served-model-name", "base", "--device", "cpu", *named, *flags)


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def server():
    with serve_all() as running:
        yield running


def complete(client, name, prompt, **settings):
    settings = {"max_tokens": 24, "temperature": 0, "logprobs": 0} | settings
    return client.completions.create(
        model=name, prompt=prompt, extra_body={"ignore_eos": True}, **settings
    )


def answer(client, name, prompt):
    return complete(client, name, prompt).choices[0].logprobs.token_logprobs


def test_they_are_listed_after_their_model(server):
    client = client_of(server)
    listed = [(each.id, getattr(each, "parent", None)) for each in client.models.list()]
    assert listed == [("base", None), ("Chat", "base"), ("sql", "base")]
    assert [client.models.retrieve(name).id for name in ["SQL", "other"]] == ["sql", "base"]
    paged = anthropic.Anthropic(base_url=server.url, api_key="none").models.list(limit=1)
    assert [each.id for each in paged] == ["base", "Chat", "sql"]


@pytest.mark.parametrize("asked, name", [("sql", "sql"), ("chat", "Chat"), ("gpt", "base")])
def test_a_name_picks_its_adapter_and_any_other_the_base(server, asked, name):
    reply = complete(client_of(server), asked, IDS, echo=True, max_tokens=0)
    assert reply.model == name
    got = reply.choices[0].logprobs.token_logprobs[1:]
    assert np.abs(got - truth(name)).max() < CPU_TOLERANCE


def test_the_log_names_the_adapter(server):
    for name in NAMES:
        reply = server.ask(TEXT, {"model": name, "prompt": [1], "max_tokens": 1})
        line = re.compile(f".* id={reply.headers['X-Request-Id']} .*\n")
        logged = until(lambda line=line: line.search(server.log()))[0]
        assert re.findall(r" lora=(\w+) ", logged) == [name] * (name != "base")


def test_every_protocol_picks(server):
    client, texts, vectors = client_of(server), set(), set()
    other = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    greedy = {"extra_body": {"temperature": 0}}
    for name in NAMES:
        asked = {"model": name, "messages": user("Hi"), "max_tokens": 16, **greedy}
        chat, message = client.chat.completions.create(n=2, **asked), other.messages.create(**asked)
        chunks = list(client.chat.completions.create(stream=True, **asked))
        response = client.responses.create(model=name, input="Hi", max_output_tokens=16, **greedy)
        embedded = client.embeddings.create(model=name, input="Hi")
        replies = [chat, message, *chunks, client.responses.retrieve(response.id), embedded]
        assert {reply.model for reply in replies} == {name}
        said = {choice.message.content for choice in chat.choices}
        said |= {"".join(chunk.choices[0].delta.content or "" for chunk in chunks)}
        assert said == {message.content[0].text} == {response.output_text}
        texts |= said
        vectors.add(tuple(embedded.data[0].embedding))
    assert len(texts) == len(vectors) == len(NAMES)


def test_a_prefix_is_cached_for_its_own_adapter(server):
    client, prompt = client_of(server), IDS[::-1]
    replies = [complete(client, name, prompt, max_tokens=2) for name in NAMES * 2]
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in replies]
    assert cached == [0] * 3 + [96] * 3
    assert [it.choices for it in replies[:3]] == [it.choices for it in replies[3:]]


def test_a_crowded_batch_with_a_draft_model_gives_what_each_gets_alone(server):
    asks = [(name, IDS[:count]) for count in (40, 70) for name in NAMES]
    alone = [answer(client_of(server), *ask) for ask in asks]
    assert len(set(map(tuple, alone))) == len(asks)
    with serve_all("--draft-model", base(), "--max-num-seqs", 4) as crowded:
        client = client_of(crowded)
        with ThreadPoolExecutor(len(asks)) as pool:
            assert list(pool.map(lambda ask: answer(client, *ask), asks)) == alone


@pytest.mark.parametrize(
    "names, cause",
    [
        (["a=", "A="], 'two adapters are named "A"'),
        (["", ""], "only one adapter can serve every request"),
        (["="], "not empty"),
        (["n" * 201 + "="], "limited to 200 bytes"),
        (["BASE="], "the model's own name"),
    ],
)
def test_names_that_cannot_be_told_apart_are_refused(names, cause):
    flags = [f"--lora={name}{adapters()['sql']}" for name in names]
    done = attempt(INGLE, "serve", base(), "--port", 0, "--served-model-name", "base", *flags)
    assert done.returncode and cause in done.stderr


@pytest.mark.slow  # Python cannot load a library that was built with a sanitizer
def test_the_python_package(monkeypatch):
    monkeypatch.setenv("INGLE_LIBRARY_FOLDER", str(BUILD))
    import ingle

    def asking(name):
        return ingle.SamplingParams(max_tokens=8, temperature=0, logprobs=0, lora=name)

    with ingle.LLM(base(), lora=adapters(), threads=1, device="cpu") as llm:
        assert llm.info["loras"] == NAMES[1:] and llm.info["lora_bytes"] > 0
        outputs = llm.generate([IDS] * 3, [asking(name) for name in [None, *NAMES[1:]]])
        assert outputs[1].tokens[0] == logits(base(), lora=adapters()["sql"])[-1].argmax()
        assert len({tuple(output.tokens) for output in outputs}) == 3
        assert llm.embed("Hi") != llm.embed("Hi", lora="sql")
        with pytest.raises(ingle.Error, match='no adapter "java"; there are: sql, Chat'):
            llm.generate("Hi", asking("java"))
        with llm.serve(block=False, port=0) as running:
            assert len(openai.OpenAI(base_url=running.url, api_key="-").models.list().data) == 3
    with ingle.LLM(base(), lora=adapters()["sql"], threads=1, device="cpu") as llm:
        assert llm.generate(IDS, asking(None)).logprobs == outputs[1].logprobs
