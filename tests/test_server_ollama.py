"""Ollama's API on a server of one model, as its own clients use it."""

import contextlib
import json

import numpy as np
import ollama
import pytest

from agents import BROKEN, REPLIES, SKY, SUM, TEMPLATE, TOOLS, written
from puppets import MARKERS, asked, encode, puppet
from serving import CHAT, EMBED, ENDLESS, TEXT, begin_reply, serve, small, user

ASK, GENERATE = "/api/chat", "/api/generate"
FUNCTIONS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in TOOLS.items()
]
GAP = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
MORE = {
    "a<|fim_suffix|>c<|fim_middle|>": "b",
    asked("wide"): written("far", '{"at":\n "a\u2028b"}'),
}
CONTEXT = 1024


@pytest.fixture(scope="module")
def server():
    model = puppet(REPLIES | MORE, TEMPLATE, CONTEXT, [*MARKERS, *GAP])
    with serve(model, "--served-model-name", "pup", "--top-k", 7) as running:
        yield running


@pytest.fixture(scope="module")
def dice():
    """A model whose every setting shows in its answer."""
    with serve(small(), "--served-model-name", "dice", "--tokenizer", puppet({})) as running:
        yield running


@pytest.fixture
def client(server):
    return ollama.Client(server.url, trust_env=False)


def lines_of(reply):
    assert (reply.status, reply.headers["Content-Type"]) == (200, "application/x-ndjson"), reply
    assert reply.text.endswith("\n")
    return [json.loads(line) for line in reply.text.splitlines()]


def refusal(server, path, status=400, **body):
    reply = server.ask(path, body)
    assert (reply.status, list(reply.data or ())) == (status, ["error"]), reply.text
    return reply.data["error"]


def tokens_of(server, messages, **more):
    return server.post("/tokenize", messages=messages, **more)["tokens"]


def test_a_chat_streams_unless_told_not_to(server):
    body = {"model": "pup:latest", "messages": user("done")}
    *pieces, last = lines_of(server.ask(ASK, body))
    assert "".join(piece["message"]["content"] for piece in pieces) == "All fine."
    assert len(pieces) > 1 and not any(piece["done"] for piece in pieces)
    whole = server.post(ASK, **body, stream=False)
    assert whole["message"] == {"role": "assistant", "content": "All fine."}
    for reply in last, whole:
        assert (reply["model"], reply["done"], reply["done_reason"]) == ("pup:latest", True, "stop")
        assert reply["prompt_eval_count"] == len(tokens_of(server, user("done")))
        assert reply["eval_count"] == len("All fine.") + 1
        parts = [reply[f"{name}_duration"] for name in ("load", "prompt_eval", "eval")]
        assert min(parts) > 0 and sum(parts) <= reply["total_duration"]
    assert whole["prompt_eval_cached_count"] == 16
    capitals = {"Messages": [{"Role": "user", "Content": "done"}], "Stream": False}
    assert server.post(ASK, **capitals)["message"] == whole["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_calls(server, client, stream):
    def turn(messages):
        reply = client.chat("pup", messages, tools=FUNCTIONS, stream=stream)
        return list(reply) if stream else [reply]

    pieces = [piece.message for piece in turn(user("go"))]
    calls = [call for piece in pieces for call in piece.tool_calls or []]
    assert [(call.function.name, call.function.arguments) for call in calls] == [SKY, SUM]
    assert "".join(piece.thinking or "" for piece in pieces) == "Two."
    results = [{"role": "tool", "content": text} for text in ("blue", "done")]
    answer = ollama.Message(role="Assistant", thinking="Two.", tool_calls=calls)
    replies = turn([*user("go"), answer, *results])
    assert "".join(reply.message.content for reply in replies) == "All fine."
    made = [{"function": {"name": name, "arguments": json.dumps(a)}} for name, a in (SKY, SUM)]
    same = {"role": "assistant", "reasoning_content": "Two.", "tool_calls": made}
    shown = [ollama.Tool(**tool).model_dump(exclude_none=True) for tool in FUNCTIONS]
    expected = tokens_of(server, [*user("go"), same, *results], tools=shown)
    assert replies[-1].prompt_eval_count == len(expected)


def test_calls_keep_to_one_line_and_broken_ones_are_text(server):
    first, _ = lines_of(server.ask(ASK, {"messages": user("wide"), "tools": FUNCTIONS}))
    assert first["message"]["tool_calls"][0]["function"]["arguments"] == {"at": "a\u2028b"}
    reply = server.post(ASK, messages=user("break"), tools=FUNCTIONS, stream=False)
    assert reply["message"] == {"role": "assistant", "content": BROKEN}


def test_think_format_and_a_begun_answer(client):
    assert client.chat("pup", user("what?"), think=False).message.content == "Plain."
    assert client.generate("pup", "ponder", think="low").thinking.startswith("abc")
    schema = {"type": "object", "properties": {"n": {"const": 3}}, "required": ["n"]}
    schema["additionalProperties"] = False
    reply = client.chat("pup", user("done"), format=schema, think=False)
    assert json.loads(reply.message.content) == {"n": 3}
    cut = client.generate("pup", "done", format="json", think=False, options={"num_predict": 1})
    assert (cut.response in "{ \n", cut.done_reason) == (True, "length")
    begun = [*user("days"), {"role": "assistant", "content": "Mon"}]
    assert client.chat("pup", begun).message.content == " Tue Wed"


def test_logprobs_are_those_of_chat(server, client):
    fields = {"logprobs": True, "top_logprobs": 2}
    expected = server.post(CHAT, messages=user("done"), **fields)["choices"][0]["logprobs"]
    lines = lines_of(server.ask(ASK, {"messages": user("done"), **fields}))
    assert [entry for line in lines for entry in line.get("logprobs", [])] == expected["content"]
    assert [e.token for e in client.generate("pup", "done", **fields).logprobs] == [*"All fine."]


@pytest.mark.parametrize(
    "options, fields",
    [
        ({"top_k": 3, "temperature": 2}, {}),
        ({"top_p": 0.1}, {}),
        ({"min_p": 0.9}, {}),
        ({"presence_penalty": -2, "frequency_penalty": -1, "repeat_last_n": -1}, {}),
        ({"repeat_penalty": 0.01}, {"repeat_last_n": 64}),
        ({"repeat_penalty": 0.01, "repeat_last_n": 2}, {}),
    ],
)
def test_options_have_their_meanings(dice, options, fields):
    prompt = "".join(map(chr, range(33, 127)))
    fixed = {"seed": 5, "num_predict": 24}
    hints = {"num_ctx": 4096, "num_gpu": 9, "num_keep": 4, "mirostat": 0, "use_mmap": True}

    def generate(**more):
        body = {"prompt": prompt, "raw": True, "stream": False}
        return dice.post(GENERATE, **body, options=fixed | hints | more)["response"]

    expected = dice.post(TEXT, prompt=prompt, **fixed, **options, **fields)["choices"][0]["text"]
    assert generate(**options) == expected != generate()


def test_the_oldest_turns_make_room(server):
    system = [{"role": "system", "content": "Be brief."}]
    turns = [[*user(f"{n}" * 150), {"role": "assistant", "content": "ok"}] for n in range(7)]

    def kept(count):
        return [*system, *sum(turns[len(turns) - count :], []), *user("done")]

    def read(**more):
        return server.post(ASK, messages=kept(7), stream=False, **more)["prompt_eval_count"]

    sizes = [len(tokens_of(server, kept(count))) for count in range(8)]
    assert sizes[7] > CONTEXT > sizes[5] > CONTEXT * 7 // 8 > sizes[4]
    assert read() == sizes[4] and read(options={"num_predict": 1}) == sizes[5]
    for count in range(4):
        assert read(options={"num_ctx": sizes[count + 1] - 1}) == sizes[count]
    assert read(options={"num_ctx": 1}) == sizes[0]
    assert "maximum context length" in refusal(server, ASK, messages=kept(7), truncate=False)
    assert "num_ctx is 9" in refusal(
        server, ASK, messages=kept(1), truncate=False, options={"num_ctx": 9}
    )


def test_an_agents_oldest_rounds_make_room(server):
    def calling(n):
        calls = [{"function": {"name": "sky", "arguments": {"n": n}}}] * 2
        results = [{"role": "tool", "content": text} for text in (f"{n}" * 99, "done")]
        return [{"role": "assistant", "tool_calls": calls}, *results]

    def kept(count):
        return [*user("go"), *(message for n in range(6 - count, 6) for message in calling(n))]

    def read(**options):
        messages = [*user("a"), {"role": "assistant", "content": "ok"}, *kept(6)]
        reply = server.post(ASK, messages=messages, stream=False, options=options)
        return reply["prompt_eval_count"]

    one, two, whole = (len(tokens_of(server, kept(count))) for count in (1, 2, 6))
    assert whole > CONTEXT and read() >= two
    assert [read(num_ctx=size) for size in (1, two - 1, two)] == [one, one, two]


def test_apps_find_it_at_the_top_and_others_find_the_page(server):
    usual = {"Host": "localhost:11434"}
    for headers in usual, usual | {"Accept": "*/*"}, {"Accept": "application/json, */*"}:
        assert server.ask("/", **headers).text == "Ollama is running"
    for headers in {}, {"Accept": "*/*"}, usual | {"Accept": "text/html,*/*;q=0.8"}:
        assert server.ask("/", **headers).headers["Content-Type"].startswith("text/html")
    assert server.ask("/page/server.js", **usual).headers["Content-Type"].startswith("text/java")


def test_a_context_goes_on_as_a_chat_would(server, client):
    first = client.generate("pup", "done", system="Be brief.")
    second = client.generate("pup", "so, done", system="Be brief.", context=first.context)
    messages = [{"role": "system", "content": "Be brief."}, *user("done")]
    messages += [{"role": "assistant", "content": "All fine."}, *user("so, done")]
    assert second.context == tokens_of(server, messages) + encode("All fine.")
    third = client.generate("pup", "done", system="Be kind.", context=second.context)
    assert "Be kind." in server.post("/detokenize", tokens=third.context)["prompt"]


def test_raw_prompts_and_gaps(dice, client):
    raw = client.generate("pup", asked("done"), raw=True, options={"stop": ["fi"]})
    assert (raw.response, raw.context) == ("All ", None)
    assert raw.prompt_eval_count == len(encode(asked("done")))
    assert client.generate("pup", "a", suffix="c").response == "b"
    assert "does not support insert" in refusal(dice, GENERATE, prompt="a", suffix="c")


def test_embeddings(dice):
    client = ollama.Client(dice.url, trust_env=False)
    expected = [row["embedding"] for row in dice.post(EMBED, input=["one", "three"])["data"]]
    reply = client.embed("dice:latest", ["one", "three"])
    np.testing.assert_allclose(reply.embeddings, expected, atol=1e-6)
    assert reply.prompt_eval_count == 8
    assert client.embeddings("dice", "one").embedding == expected[0]
    [short] = client.embed("dice", "one", dimensions=4).embeddings
    np.testing.assert_allclose(short, expected[0][:4] / np.linalg.norm(expected[0][:4]), atol=1e-6)
    [cut] = client.embed("dice", "one more", options={"num_ctx": 3}).embeddings
    assert cut == reply.embeddings[0]
    assert (client.embed("dice", []).embeddings, client.embeddings("dice").embedding) == ([], [])
    long = {"input": "a" * 70000, "truncate": False}
    assert "maximum context length" in refusal(dice, "/api/embed", **long)
    assert "not made for embedding" in refusal(dice, "/api/embed", 404, model="nomic", input="a")


def test_descriptions(server, client):
    [listed], [loaded] = client.list().models, client.ps().models
    assert listed.model == loaded.model == "pup:latest" and len(listed.digest) == 64
    assert (listed.details.family, loaded.context_length) == ("llama", CONTEXT)
    assert 0 < listed.size < loaded.size
    shown = client.show("pup")
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert shown.modelinfo["llama.context_length"] == CONTEXT and "top_k 7" in shown.parameters
    [entry] = server.ask("/v1/models").data["data"]
    assert entry["sampling"] == server.post("/api/show", name="pup")["sampling"]
    assert (entry["sampling"]["top_k"], entry["sees_images"]) == (7, False)
    assert server.ask("/api/version").data["version"].count(".") == 2
    assert server.ask("/api/suggestions").data["can_download"] is False
    assert client.pull("PUP:latest").status == "success"
    assert "without --model" in refusal(server, "/api/pull", 409, model="a/b")
    counted = server.post("/tokenize", messages=user("a"), return_tokens=False)
    assert counted == {"count": len(tokens_of(server, user("a"))), "max_model_len": CONTEXT}


def test_a_lower_priority_goes_first():
    flags = ["--device", "reference", "--max-num-seqs", 1, "--idle-timeout", 86400]
    with serve(small(), *flags) as server, contextlib.ExitStack() as stack:

        def submit(**fields):
            """A stream begins once the engine has its request."""
            with server.send(TEXT, ENDLESS | fields | {"stream": True}) as connection:
                return stack.enter_context(begin_reply(connection))

        first, _, urgent = submit(priority=-2), submit(), submit(priority=-1, max_tokens=1)
        first.close()
        assert urgent.read().endswith(b"[DONE]\n\n")
        assert server.metrics()["vllm:generation_tokens_total"] < ENDLESS["max_tokens"]


@pytest.mark.parametrize(
    "path, body, start",
    [
        (ASK, {"messages": [{"content": "a"}]}, "messages[0].role is required"),
        (ASK, {"messages": user(["a"])}, "messages[0].content must be a string"),
        (ASK, {"messages": [{"role": "user", "images": [1]}]}, "messages[0].images must hold"),
        (ASK, {"messages": [{"role": "user", "images": ["AAAA"]}]}, "messages[0].images[0] "),
        (ASK, {"messages": user("a"), "keep_alive": "5 minutes"}, "keep_alive must be"),
        (ASK, {"messages": user("a"), "options": {"mirostat": 2}}, "options.mirostat is not"),
        (ASK, {"messages": user("a"), "priority": "high"}, "priority must be"),
        (GENERATE, {"prompt": "a", "images": ["AAAA"]}, "images[0] "),
        (GENERATE, {"prompt": "a", "raw": True, "system": "b"}, "system cannot be given in raw"),
        (GENERATE, {"prompt": "a", "template": "{{ .System }}"}, "template is not supported"),
        (GENERATE, {"prompt": "a", "context": [9999]}, "context must hold token ids"),
        ("/api/embed", {"input": [1]}, "input must be a string"),
        ("/api/show", {}, "model is required"),
    ],
)
def test_refusals_name_the_field(server, path, body, start):
    assert refusal(server, path, **body).startswith(start)


@pytest.mark.slow
def test_langchain(server):
    from langchain_ollama import ChatOllama

    settings = {"client_kwargs": {"trust_env": False}, "validate_model_on_init": True}
    model = ChatOllama(model="pup", base_url=server.url, reasoning=True, num_ctx=999, **settings)
    reply = model.bind_tools(FUNCTIONS).invoke("go")
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == [SKY, SUM]
    assert reply.additional_kwargs["reasoning_content"] == "Two."
    results = [
        {"role": "tool", "content": "done", "tool_call_id": call["id"]} for call in reply.tool_calls
    ]
    pieces = list(model.stream([*user("go"), reply, *results]))
    assert "".join(piece.text for piece in pieces) == "All fine."
    assert sum(pieces[1:], pieces[0]).usage_metadata["output_tokens"] == 10
