"""Every route through the `openai` SDK, against transformers and sentence-transformers."""

import base64
import json

import numpy as np
import openai
import pytest
from openai.types import Completion, CreateEmbeddingResponse, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from checkpoints import sentence_model, transformers_greedy, transformers_logits
from forward import log_softmax
from library import library
from serving import chunks_of, serve, user
from support import real_model

# The SDK says so of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")

QUESTION = user("What is the capital of France?")
STORY = "Once upon a time, a goose lived by the river."
OURS = {"timings", "reasoning_content", "context_length", "max_model_len"}
OURS |= {"type", "display_name", "created_at", "max_input_tokens", "max_tokens", "lifecycle"}
OURS |= {"purpose", "sees_images", "hears_audio", "can_think", "sampling"}


def unknown_fields(value):
    if isinstance(value, BaseModel):
        return set(value.model_extra) | unknown_fields(list(vars(value).values()))
    return set().union(*map(unknown_fields, value)) if isinstance(value, list) else set()


def valid(kind, data):
    """With no value converted, and no field that is neither OpenAI's nor documented."""
    parsed = kind.model_validate_json(json.dumps(data), strict=True)
    assert unknown_fields(parsed) <= OURS
    return parsed


def checked(kind, route, model="any", **request):
    """The SDK's own reading of a reply, which must also be valid as it was sent."""
    reply = route.with_raw_response.create(model=model, **request)
    valid(kind, json.loads(reply.text))
    return reply.parse()


def connect(server, strict=True):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="secret",
        max_retries=0,
        _strict_response_validation=strict,
    )


@pytest.fixture(scope="module")
def server():
    flags = ["--api-key", "secret", "--served-model-name", "org/smol", "--max-model-len", 512]
    with serve(real_model(), *flags) as server:
        yield server


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture
def lenient(server):
    """For where the SDK's types refuse what OpenAI itself sends."""
    with connect(server, strict=False) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(real_model())


@pytest.mark.slow
class TestRealModel:
    def test_chat(self, client, tokenizer):
        prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
        *answer, _ = expected = transformers_greedy(real_model(), prompt, 20)
        rows = log_softmax(transformers_logits(real_model(), prompt + answer))[len(prompt) - 1 :]
        request = {"messages": QUESTION, "temperature": 0, "logprobs": True, "top_logprobs": 3}
        reply = checked(ChatCompletion, client.chat.completions, **request)
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(answer), "stop")
        assert (reply.model, reply.usage.prompt_tokens) == ("org/smol", len(prompt))
        assert reply.usage.completion_tokens == len(expected)
        assert reply.usage.total_tokens == len(prompt) + len(expected)
        for entry, token, row in zip(choice.logprobs.content, answer, rows[:-1], strict=True):
            assert entry.token == bytes(entry.bytes).decode() == tokenizer.decode(token)
            assert entry.logprob == entry.top_logprobs[0].logprob
            likeliest = np.sort(row)[:-4:-1]
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(likeliest, abs=0.05)

    def test_a_chat_stream_adds_up_to_the_whole_reply(self, client):
        request = {"messages": user("Tell a story."), "n": 2, "seed": 5, "logprobs": True}
        request |= {"top_logprobs": 2, "max_completion_tokens": 12, "max_tokens": 3}
        whole = checked(ChatCompletion, client.chat.completions, **request)
        request |= {"model": "any", "stream_options": {"include_usage": True}}
        with client.chat.completions.with_streaming_response.create(**request, stream=True) as raw:
            chunks = [valid(ChatCompletionChunk, chunk) for chunk in chunks_of(raw.text())]
        assert len({chunk.id for chunk in chunks}) == 1
        assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens == 24
        assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0
        choices = [choice for chunk in chunks for choice in chunk.choices]
        read = list(client.chat.completions.create(**request, stream=True))
        for expected in whole.choices:
            own = [choice for choice in choices if choice.index == expected.index]
            assert own == [c for chunk in read for c in chunk.choices if c.index == expected.index]
            assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
            assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
            assert "".join(part.delta.content or "" for part in own) == expected.message.content
            entries = [entry for part in own if part.logprobs for entry in part.logprobs.content]
            assert [e.to_dict() for e in entries] == expected.logprobs.to_dict()["content"]
        assert whole.choices[0].message != whole.choices[1].message

    def test_the_sdk_collects_a_stream(self, client):
        request = {"model": "any", "messages": QUESTION, "temperature": 0}
        with client.chat.completions.stream(**request) as stream:
            assert "Paris" in stream.get_final_completion().choices[0].message.content

    def test_completions_in_each_form(self, client, tokenizer):
        ids = [tokenizer.encode(text) for text in (STORY, "1, 2, 3,")]
        answers = [tokenizer.decode(transformers_greedy(real_model(), one, 5)) for one in ids]
        for prompt, count in ((STORY, 1), (ids[0], 1), ([STORY, "1, 2, 3,"], 2), (ids, 2)):
            request = {"prompt": prompt, "max_tokens": 5, "temperature": 0, "logprobs": 2, "n": 2}
            reply = checked(Completion, client.completions, **request)
            expected = [answer for answer in answers[:count] for _ in range(2)]
            assert [(c.index, c.text) for c in reply.choices] == list(enumerate(expected))
            assert reply.usage.prompt_tokens == sum(map(len, ids[:count]))

    def test_a_completion_stream(self, client, lenient):
        request = {"prompt": STORY, "max_tokens": 8, "temperature": 0, "logprobs": 1}
        [whole] = checked(Completion, client.completions, **request).choices
        request |= {"model": "any", "stream": True, "stream_options": {"include_usage": True}}
        *parts, end, usage = (chunk.to_dict() for chunk in lenient.completions.create(**request))
        for part in parts:  # the type has no room for the null of a choice that goes on
            assert part["choices"][0]["finish_reason"] is None
            part["choices"][0]["finish_reason"] = "length"
        choices = [valid(Completion, chunk).choices[0] for chunk in [*parts, end]]
        assert "".join(choice.text for choice in choices) == whole.text
        assert [t for choice in choices for t in choice.logprobs.tokens] == whole.logprobs.tokens
        assert valid(Completion, usage).usage.completion_tokens == 8

    def test_scoring_a_prompt(self, lenient, tokenizer):
        encoded = tokenizer(STORY, return_offsets_mapping=True)
        ids = encoded["input_ids"]
        request = {"model": "any", "prompt": STORY, "echo": True, "logprobs": 1, "max_tokens": 0}
        data = lenient.completions.create(**request).to_dict()
        lists = data["choices"][0]["logprobs"]  # nor has it room for the first token's nulls
        assert lists["token_logprobs"].pop(0) is lists["top_logprobs"].pop(0) is None
        [choice] = valid(Completion, data).choices
        rows = log_softmax(transformers_logits(real_model(), ids))
        expected = rows[range(len(ids) - 1), ids[1:]]
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=0.05)
        assert choice.logprobs.text_offset == [start for start, _ in encoded["offset_mapping"]]
        assert choice.text == "".join(choice.logprobs.tokens) == STORY

    def test_embeddings(self, client):
        request = {"model": "org/smol", "input": [STORY, "Hi"], "encoding_format": "float"}
        reply = checked(CreateEmbeddingResponse, client.embeddings, **request)
        vectors = np.array([item.embedding for item in reply.data])
        assert vectors.shape == (2, 576) and np.linalg.norm(vectors, axis=1) == pytest.approx(1)

    def test_models(self, client):
        [listed] = client.models.list()
        assert listed == client.models.retrieve("org/smol") == client.models.retrieve("other")
        valid(Model, json.loads(client.models.with_raw_response.retrieve("org/smol").text))
        assert (listed.id, listed.context_length, listed.max_model_len) == ("org/smol", 512, 512)

    def test_the_routes_that_openai_lacks(self, server, client, tokenizer):
        def post(path, **body):
            return client.post(server.url + path, body=body, cast_to=object)

        text = "Grüß 🦩 <|im_end|>\0"
        ids = tokenizer.encode(text)
        assert post("/tokenize", prompt=text) == {
            "tokens": ids,
            "count": len(ids),
            "max_model_len": 512,
        }
        assert post("/detokenize", tokens=ids) == {"prompt": text}
        for opens in (True, False):
            chat = {"messages": QUESTION, "add_generation_prompt": opens}
            prompt = tokenizer.apply_chat_template(
                QUESTION, add_generation_prompt=opens, tokenize=False
            )
            assert post("/apply-template", **chat) == {"prompt": prompt}
            assert post("/tokenize", **chat)["tokens"] == tokenizer.encode(prompt)
        for path in ("/health", "/healthz"):
            assert client.get(server.url + path, cast_to=object) == {"status": "ok"}
        assert 'model_name="org/smol"' in client.get(f"{server.url}/metrics", cast_to=str)

    def test_errors(self, client):
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(model="any", messages=QUESTION, top_p=2)
        assert valid(ErrorObject, caught.value.body).param == "top_p"
        with pytest.raises(openai.AuthenticationError) as caught:
            client.with_options(api_key="wrong").models.list()
        assert valid(ErrorObject, caught.value.body).code == "invalid_api_key"
        with pytest.raises(openai.NotFoundError) as caught:
            client.files.list()
        assert valid(ErrorObject, caught.value.body).code == "not_found"


@pytest.mark.slow
def test_a_default_prompt_is_added_as_sentence_transformers_adds_it(tmp_path):
    oracle = sentence_model(tmp_path, "mean", True)
    oracle.prompts = {"query": "Find: ", "document": "Passage: "}
    oracle.default_prompt_name = "document"
    oracle.save(str(tmp_path), create_model_card=False)
    expected = np.array([oracle.encode(STORY), oracle.encode(STORY, prompt_name="query")])
    with serve(tmp_path, "--device", "reference") as server:
        data = server.post("/v1/embeddings", input=[STORY, "Find: " + STORY])["data"]
    got = np.array([item["embedding"] for item in data])
    assert got == pytest.approx(expected, rel=1e-4, abs=1e-4)
    with library(tmp_path, device="reference") as api:
        assert api.generate(text=STORY, embed=True).last.embedding == pytest.approx(
            got[0], abs=1e-5
        )


@pytest.mark.parametrize("mode, normalize", [("lasttoken", True), ("mean", False)])
def test_embeddings_equal_sentence_transformers(tmp_path, mode, normalize):
    oracle = sentence_model(tmp_path, mode, normalize)
    texts = [STORY, "Grüß dich 🦩", STORY * 3]
    ids = [oracle.tokenizer.encode(text) for text in texts]
    with serve(tmp_path, "--device", "reference") as server, connect(server, False) as client:

        def embed(given, **more):
            request = {"input": given, "encoding_format": "float", **more}
            request["extra_body"] = {"model_token_ids": True}
            reply = checked(CreateEmbeddingResponse, client.embeddings, **request)
            assert [item.index for item in reply.data] == list(range(len(reply.data)))
            return np.array([item.embedding for item in reply.data], np.float32)

        got = embed(texts)
        assert got == pytest.approx(oracle.encode(texts), rel=1e-4, abs=1e-4)
        assert (embed(ids) == got).all() and (embed(ids[1]) == embed(texts[1])).all()
        short = oracle.encode(texts, truncate_dim=31, normalize_embeddings=normalize)
        assert embed(texts, dimensions=31) == pytest.approx(short, rel=1e-4, abs=1e-4)

        reply = client.embeddings.create(model="any", input=texts)  # asks for base64, and decodes
        assert (np.array([item.embedding for item in reply.data]) == got).all()
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
        [item] = server.post("/v1/embeddings", input=STORY, encoding_format="base64")["data"]
        assert base64.b64decode(item["embedding"], validate=True) == got[0].astype("<f4").tobytes()
