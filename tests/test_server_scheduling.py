"""Many clients at once, and clients that leave or lag."""

import contextlib
import random
import re
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from puppets import CHATML, asked, puppet
from serving import (
    CHAT,
    ENDLESS,
    RUNNING,
    TEXT,
    WAITING,
    begin_reply,
    chunks_of,
    error_of,
    message,
    read_reply,
    serve,
    small,
    until,
    user,
)

LONG_PROMPT = {"prompt": [1] * 60000, "max_tokens": 1}
STEPS, GENERATED = "ingle_steps_total", "ingle_generated_tokens_total"


def mixed_requests(count):
    dice = random.Random(count)
    shared = dice.choices(range(256), k=100)
    return [
        {
            "prompt": shared[: dice.randrange(100)] + dice.choices(range(256), k=1 + seed * 7 % 60),
            "max_tokens": dice.randrange(1, 96),
            "stream": dice.random() < 0.7,
            "repetition_penalty": dice.choice([1, 1.3]),
        }
        | {"seed": seed, "temperature": 1.2, "logprobs": 0, "ignore_eos": True}
        for seed in range(count)
    ]


def tokens(server, request):
    """Each with its log-probability."""
    chunks = server.stream(TEXT, **request) if request["stream"] else [server.post(TEXT, **request)]
    lists = [chunk["choices"][0]["logprobs"] for chunk in chunks]
    found = [pair for at in lists for pair in zip(at["tokens"], at["token_logprobs"], strict=True)]
    assert len(found) == request["max_tokens"]
    return found


def hang_up(server, request, dice):
    """In mid-request, before the reply or in mid-reply; politely or with a reset."""
    data = message(TEXT, request | {"max_tokens": 256})
    is_whole = dice.random() < 0.85
    with server.connect(data if is_whole else data[: dice.randrange(len(data))]) as connection:
        for _ in range(dice.randrange(6) * is_whole * request["stream"]):
            connection.recv(500)
        if dice.random() < 0.5:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """One at a time, each under a key of its own so that nothing comes from the cache."""
    requests = mixed_requests(64)
    keys = tmp_path_factory.mktemp("alone") / "keys"
    keys.write_text("".join(f"the-key-of-seed-{seed}\n" for seed in range(64)))
    with serve(small(), "--api-key-file", keys, "--threads", 1) as server:
        results = []
        for request in requests:
            server.headers = {"X_Api_Key": f"the-key-of-seed-{request['seed']}"}
            results.append(tokens(server, request))
        assert server.metrics()["ingle_cached_tokens_total"] == 0
    return requests, results


@pytest.mark.threads
def test_together_cold_and_cached(alone):
    requests, expected = (items[:16] for items in alone)
    with serve(small()) as server, ThreadPoolExecutor(16) as pool:
        for _ in range(2):
            before = server.metrics()["ingle_cached_tokens_total"]
            assert list(pool.map(lambda one: tokens(server, one), requests)) == expected
        pages = sum((len(request["prompt"]) - 1) // 16 for request in requests)
        assert server.at_rest()["ingle_cached_tokens_total"] - before == 16 * pages


@pytest.mark.threads
def test_64_clients_with_hang_ups_on_a_small_cache(alone):
    requests, expected = alone

    def client(request):
        dice = random.Random(request["seed"])
        for _ in range(dice.randrange(3)):
            hang_up(server, dice.choice(requests), dice)
        return tokens(server, request)

    def has_been_crowded():
        assert list(pool.map(client, requests)) == expected
        now = server.at_rest()
        return now["ingle_preemptions_total"] > 0 and now[499] > 0

    flags = ["--max-model-len", 256, "--kv-cache-size", "100kB", "--max-num-batched-tokens", 90]
    with serve(small(), *flags) as server, ThreadPoolExecutor(64) as pool:
        assert list(pool.map(client, requests)) == expected
        until(has_been_crowded)


@pytest.mark.threads
def test_a_shared_prefix_is_computed_once():
    prefix = list(range(256)) * 4
    with serve(small(), "--max-num-batched-tokens", 64) as server:
        sent = [server.send(TEXT, {"prompt": [*prefix, at], "max_tokens": 1}) for at in range(8)]
        usages = [read_reply(connection).data["usage"] for connection in sent]
        for connection in sent:
            connection.close()
    cached = sorted(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached == [0] + [len(prefix)] * 7


@pytest.mark.threads
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queue", "prefill", "decode"])
def test_a_hang_up_stops_the_work_within_a_step(stage, stream):
    flags = ["--device", "reference", "--max-num-seqs", 1, "--max-num-batched-tokens", 16]
    with serve(small(), *flags) as server:
        request = LONG_PROMPT if stage == "prefill" else ENDLESS
        with server.send(TEXT, request | {"stream": stream}):
            assert server.when(lambda now: now[STEPS] > 2)["ingle_cache_pages_used"] > 0
            if stage == "queue":
                with server.send(TEXT, {"prompt": [2] * 50, "stream": stream}):
                    server.when(lambda now: now[WAITING] == 1)
                server.when(lambda now: (now[499], now[WAITING]) == (1, 0))
        noticed = server.when(lambda now: now[499] == 1 + (stage == "queue"))
        last = server.at_rest()
        assert last[STEPS] <= noticed[STEPS] + 1
        assert last["ingle_prompt_tokens_total"] == len(request["prompt"])
        assert (last[GENERATED] == 0) == (stage == "prefill")


@pytest.mark.threads
def test_a_long_prefill_keeps_its_stream_alive_and_others_going():
    flags = ["--device", "reference", "--idle-timeout", 2, "--log-level", "debug"]
    with (
        serve(small(), *flags, "--max-num-batched-tokens", 32) as server,
        server.send(TEXT, LONG_PROMPT | {"stream": True}) as connection,
        begin_reply(connection) as reply,
    ):
        server.when(lambda now: now[STEPS] > 0)
        server.post(TEXT, prompt="Hi", max_tokens=10, ignore_eos=True)
        until(lambda: len(re.findall(r"step sequences=2 prompt=\d\d decode=1 ", server.log())) == 9)
        assert reply.read(5 * 14) == b": keep-alive\n\n" * 5  # which outlasts the idle timeout


@pytest.mark.threads
def test_a_client_that_does_not_read_is_paused_until_it_does():
    request = {"messages": user("Hi"), "seed": 1, "ignore_eos": True, "stream": True}
    request |= {"logprobs": True, "top_logprobs": 20, "max_tokens": 65000}
    with (
        serve(small(), "--max-num-seqs", 1, "--idle-timeout", 3600) as server,
        server.connect(message(CHAT, request), window=4096) as connection,
    ):
        server.when(lambda now: now[GENERATED] > 0)
        [start] = server.post(CHAT, **request | {"stream": False, "max_tokens": 50})["choices"]

        def stuck():
            before = server.metrics()
            server.post(TEXT, prompt="Hi", max_tokens=5, ignore_eos=True)
            now = server.metrics()
            assert now[GENERATED] < 10000
            made = now[GENERATED] - before[GENERATED]
            return (made, now[RUNNING], now[WAITING]) == (5, 0, 1) and now

        now = until(stuck)
        with begin_reply(connection) as reply:
            entries = []
            while len(entries) <= now[GENERATED]:
                event = (reply.readline() + reply.readline()).decode()
                for chunk in chunks_of(event + "data: [DONE]\n\n"):
                    entries += (chunk["choices"][0]["logprobs"] or {"content": []})["content"]
        assert entries[:50] == start["logprobs"]["content"]


def bound(length, **fields):
    """A request whose schema costs time and memory for each word that it allows."""
    schema = {"type": "string", "pattern": rf"^(\p{{L}}+ ){{1,{length}}}$"}
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return {"prompt": [1], "max_tokens": 1, "response_format": shape} | fields


def cpu_ticks(server):
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().split()
    return int(fields[13]) + int(fields[14])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the processor's time from /proc")
def test_a_schema_is_compiled_once_for_all_the_choices():
    with serve(small(), "--threads", 1) as server:
        start = cpu_ticks(server)
        server.post(TEXT, **bound(300))
        middle = cpu_ticks(server)
        assert len(server.post(TEXT, **bound(300, prompt=[[1]] * 3, n=64))["choices"]) == 192
        assert cpu_ticks(server) - middle < 20 * (middle - start + 1)


@pytest.mark.threads
@pytest.mark.skipif(sys.platform != "linux", reason="reads the processor's time from /proc")
def test_cheap_requests_pass_costly_schemas_and_hang_ups_stop_those():
    with serve(small(), "--threads", 1) as server:
        start = cpu_ticks(server)
        server.post(TEXT, **bound(300))
        one = cpu_ticks(server) - start + 1
        with contextlib.ExitStack() as stack:
            for _ in range(24):
                stack.enter_context(server.send(TEXT, bound(300)))
            server.when(lambda now: now[WAITING] + now["ingle_request_seconds_count"] >= 24)
            server.post(TEXT, prompt=[1], max_tokens=1, user="x" * 300000)
            server.post(TEXT, **bound(1, response_format={"type": "json_object"}))
        server.at_rest()
        assert cpu_ticks(server) - start < 16 * one


def with_tools(parameters):
    """A server whose prompts show only a tool's name, and a request with a tool."""
    template = "{% if tools %}<tool_call>{{ tools[0].function.name }}{% endif %}" + CHATML
    model = puppet({asked(): "Hi", asked("sing"): "la " * 20}, template, context=65536)
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    flags = ["--tool-parser", "hermes", "--max-num-seqs", 1, "--idle-timeout", 86400]
    return serve(model, *flags), {"messages": user("Hi"), "tools": tools}


@pytest.mark.slow
def test_large_grammars_share_a_total_and_leave_room_for_small_ones():
    serving, request = with_tools({"type": "object", "description": "x" * 9000000})
    endless = request | {"messages": user("sing"), "stream": True, "logprobs": True}
    with serving as server:
        with contextlib.ExitStack() as stack:
            for _ in range(2):
                line = stack.enter_context(server.connect(message(CHAT, endless), window=1024))
                reply = stack.enter_context(begin_reply(line))
                assert b"choices" in next(text for text in reply if text.startswith(b"data:"))
            assert error_of(server.ask(CHAT, request), 429).code == "schemas_full"
            shape = {"type": "json_object"}
            server.post(CHAT, messages=user("Hi"), response_format=shape, max_tokens=1)
        server.at_rest()
        server.post(CHAT, **request)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_tools_are_parsed_once_for_all_the_choices():
    def peak():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024

    shape = {"type": "object", "properties": {str(key): {} for key in range(4000)}}
    serving, request = with_tools(shape)
    with serving as server:
        server.post(CHAT, **request)
        before = peak()
        server.post(CHAT, **request, n=128, max_tokens=1)
        assert peak() - before < 100e6
