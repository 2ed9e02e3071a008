"""Two replicas behind vllm-router, started as docs/guides/routers.md says."""

import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import openai

from serving import serve, until, user
from support import real_model

TOPICS = ["Geese fly south. ", "1 + 1 = 2; ", "Rain fell all day. ", "{ return 0; } "]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def router(replicas):
    port = free_port()
    command = [Path(sys.executable).with_name("vllm-router"), "--policy", "cache_aware"]
    command += ["--cb-failure-threshold", "2"]
    command += ["--worker-urls", *(replica.url for replica in replicas)]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    # The client tries once, so that only the router can hide a failure.
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def is_up():
        assert process.poll() is None
        with contextlib.suppress(openai.APIError):
            return client.models.list().data

    with subprocess.Popen(command) as process, client:
        try:
            until(is_up)
            yield client
        finally:
            process.kill()


def test_prefixes_stay_with_a_replica_and_survive_its_death():
    flags = [real_model(), "--threads", 1, "--served-model-name", "smol"]
    with serve(*flags) as one, serve(*flags) as two, router([one, two]) as client:

        def ask(topic, **more):
            request = {"model": "smol", "messages": user(topic * 20), "temperature": 0}
            return client.chat.completions.create(**request, max_tokens=4, **more)

        texts = {topic: ask(topic).choices[0].message.content for topic in TOPICS}
        for topic in TOPICS[::-1] + TOPICS:
            usage = ask(topic).usage
            assert usage.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 16

        busier = max(one, two, key=lambda replica: replica.metrics()["ingle_prompt_tokens_total"])
        busier.process.kill()
        busier.process.wait()
        for topic in TOPICS * 2:
            assert ask(topic).choices[0].message.content == texts[topic]
            chunks = ask(topic, stream=True)
            assert "".join(c.choices[0].delta.content or "" for c in chunks) == texts[topic]
