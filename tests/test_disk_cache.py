"""Prefixes outlast their model, bit for bit, and no harm to the files spoils an answer."""

import json
import os
import random
import resource
import shutil
import time

import pytest

from adapters import plain_adapter
from checkpoints import read_safetensors, tiny
from families import MODELS
from library import Refused, library
from serving import PATIENCE, TEXT, serve, until
from support import slow_but_for

DENSE, SLIDING, HYBRID = "qwen3", "gemma3_text", "qwen3_5_text"
ALL_SLIDING, LATENT = "mistral", "glm4_moe_lite"
LOADING = {"device": "cpu", "threads": 1, "max_model_len": 1024}
ASKING = {"max_tokens": 20, "ignore_eos": True, "top_logprobs": 2, "seed": 1}


def model(name=DENSE):
    return tiny(**MODELS[name])


def text(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def ask(api, tokens, **options):
    """How much was cached, and all the bits of the answer."""
    reply = api.complete(tokens, **ASKING | options)
    return reply.last.cached_tokens, [(e.token, e.logprob, e.top) for e in reply.of("token")]


def once(folder, cache, asking=None, **options):
    with library(folder, **LOADING | options, disk_cache=cache) as api:
        return ask(api, text(200), **asking or {})


def entries(cache):
    return list(cache.glob("prefixes/[0-9a-f]*.*"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.threads) for name in (SLIDING, HYBRID)]
    + slow_but_for([DENSE, ALL_SLIDING, LATENT], []),
)
def test_a_prompt_and_its_next_turn_resume_after_a_restart(name, tmp_path):
    with library(model(name), **LOADING, disk_cache=tmp_path) as api:
        cached, answer = ask(api, text(600))
    turn = text(600) + [int(token) for token, *_ in answer] + text(30, 1)
    with library(model(name), **LOADING, disk_cache=tmp_path) as api:
        assert (cached, ask(api, text(600))) == (0, (592, answer))
        assert api.stats().disk_cached_tokens == 592
    with library(model(name), **LOADING, disk_cache=tmp_path) as api:
        cached, answer = ask(api, turn)
        assert (cached, ask(api, turn, cache_scope=1)) == (608, (0, answer))
        assert api.stats().disk_faults == 0


def test_entries_serve_only_the_settings_that_made_them(tmp_path):
    others = [{"kv_cache_dtype": "int8"}, {"quantize_bits": 8}, {"quantize_bits": 4}]
    others += [{"device": "reference"}, {"page_size": 32}]
    for options in [{}, *others]:
        cached, answer = once(model(), tmp_path, **options)
        assert (cached, once(model(), tmp_path, **options | {"threads": 2})) == (0, (192, answer))


def test_entries_do_not_outlive_their_weights_or_their_adapter(tmp_path):
    folder, cache = shutil.copytree(model(), tmp_path / "model"), tmp_path / "cache"
    loras = {name: plain_adapter(folder, tmp_path / name, 2, at) for at, name in enumerate("ab")}
    _, plain = once(folder, cache)
    assert once(folder, cache, loras=loras) == (192, plain)
    cached, adapted = once(folder, cache, {"lora": "a"}, loras=loras)
    assert (cached, once(folder, cache, {"lora": "b"}, loras=loras)[0]) == (0, 0)
    assert once(folder, cache, {"lora": "c"}, loras={"c": loras["a"]}) == (192, adapted)
    plain_adapter(folder, loras["a"], 2, seed=5)
    assert once(folder, cache, {"lora": "a"}, loras=loras)[0] == 0

    weights = folder / "model.safetensors"
    before = weights.stat()
    with weights.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert once(folder, cache)[0] == 0


def test_entries_do_not_outlive_a_shard_that_only_the_index_names(tmp_path):
    folder, cache = shutil.copytree(model(), tmp_path / "model"), tmp_path / "cache"
    (folder / "parts").mkdir()
    shard = (folder / "model.safetensors").rename(folder / "parts" / "one.safetensors")
    names = read_safetensors(shard)[0].keys() - {"__metadata__"}
    index = {"weight_map": dict.fromkeys(names, "parts/one.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert [once(folder, cache)[0] for _ in range(2)] == [0, 192]
    os.replace(shutil.copy(shard, tmp_path / "other"), shard)
    assert once(folder, cache)[0] == 0


def test_files_are_private_and_a_bad_folder_is_named(tmp_path):
    once(model(), tmp_path / "new" / "cache")
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    (tmp_path / "file").touch()
    with library() as api, pytest.raises(Refused, match=r"disk cache in .*file.*Not a directory"):
        api.load(name=model(), disk_cache=tmp_path / "file")


@pytest.mark.threads
def test_two_processes_share_one_cap_and_leave_other_files(tmp_path):
    cap, kept = 300_000, [tmp_path / "responses" / "one", tmp_path / "prefixes" / "notes.txt"]
    for path in kept:
        path.parent.mkdir()
        path.write_bytes(bytes(cap))
    options = LOADING | {"disk_cache": tmp_path, "disk_cache_bytes": cap}
    with library(model(), **options) as first, library(model(HYBRID), **options) as second:
        for seed in range(6):
            for api in (first, second):
                api.submit(slot=0, tokens=text(300, seed), max_tokens=1)
            for api in (first, second):
                api.collect(slot=0)
    assert cap / 2 < sum(-(-path.stat().st_size // 4096) * 4096 for path in entries(tmp_path)) < cap
    assert all(path.stat().st_size == cap for path in kept)


@pytest.mark.parametrize("limit", [0, 1000])
def test_a_full_disk_costs_only_the_cache(limit, tmp_path):
    _, answer = once(model(HYBRID), None)
    with library() as api:
        resource.prlimit(api.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        api.load(name=model(HYBRID), **LOADING, disk_cache=tmp_path)
        assert ask(api, text(200)) == (0, answer)
        until(lambda: api.stats().disk_faults)
        assert not entries(tmp_path)
        resource.prlimit(api.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert ask(api, text(200)) == (192, answer)
        _, other = ask(api, text(200, 1))
    with library(model(HYBRID), **LOADING, disk_cache=tmp_path) as api:
        assert ask(api, text(200, 1)) == (192, other)
        assert ask(api, text(200))[1] == answer


@pytest.mark.parametrize("name", slow_but_for([DENSE, SLIDING, HYBRID], [HYBRID]))
def test_a_server_that_is_killed_while_it_writes_leaves_nothing_wrong(name, tmp_path):
    flags = ["--device", "cpu", "--threads", 1, "--max-model-len", 1024]
    dice = random.Random(0)
    bodies = [
        {"prompt": text(500, at), "max_tokens": 8, "seed": 1, "logprobs": 2} for at in range(4)
    ]
    with serve(model(name), *flags) as server:
        expected = [server.post(TEXT, **body)["choices"] for body in bodies]
    for at, body in enumerate(bodies):
        with serve(model(name), *flags, "--disk-cache", tmp_path) as server:
            assert not at or server.post(TEXT, **bodies[at - 1])["choices"] == expected[at - 1]
            before = set(entries(tmp_path))
            count, deadline = dice.randint(1, 30), time.monotonic() + PATIENCE
            with server.send(TEXT, body):
                while len(set(entries(tmp_path)) - before) < count:  # `until` would be too late
                    assert time.monotonic() < deadline
                server.process.kill()
                server.process.wait()
    with serve(model(name), *flags, "--disk-cache", tmp_path) as server:
        assert [server.post(TEXT, **body)["choices"] for body in bodies] == expected
        assert server.metrics()["ingle_disk_faults_total"] == 0
    with serve(model(name), *flags, "--disk-cache", tmp_path) as server:
        replies = [server.post(TEXT, **body) for body in bodies]
    assert [reply["choices"] for reply in replies] == expected
    assert {r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies} == {496}
