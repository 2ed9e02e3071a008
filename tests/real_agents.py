"""Claude Code and Codex themselves, each at a task that a puppet leads it through. Run by hand:

    INGLE_CLAUDE=.../claude INGLE_CODEX=.../codex pytest tests/real_agents.py

The programs are in the PyPI packages claude-agent-sdk and openai-codex-cli-bin. Each gets an empty
home folder and only this server's address. What it sent and got is left in pytest's tmp_path.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import pytest

from scripts import every_family, following
from serving import PATIENCE, serve

HERE = Path(__file__).parent


@contextlib.contextmanager
def scripted(family, steps, folder):
    """The address of a server that follows the steps, and a list of its requests and replies."""
    model, exchanges = following(family, steps), []

    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            reply = server.ask(self.path, body)
            exchanges.append((json.loads(body), reply))
            (folder / f"{len(exchanges)}.json").write_bytes(body)
            (folder / f"{len(exchanges)}.reply").write_text(reply.text)
            self.send_response(reply.status)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.text.encode())

        def log_message(self, *_):
            pass

    with serve(model) as server, ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{relay.server_port}", exchanges
        finally:
            relay.shutdown()
    assert [reply.text for _, reply in exchanges if reply.status != 200] == []


def run(program, words, home, **env):
    (home / "work").mkdir(exist_ok=True)
    done = subprocess.run(
        [os.environ[program], *words],
        env={"PATH": "/usr/bin:/bin", "HOME": str(home)} | env,
        cwd=home / "work",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ledger(home):
    return {"command": sys.executable, "args": [str(HERE / "real_agents_mcp.py"), f"{home}/ledger"]}


def usage_of(reply):
    """The prompt's tokens, and how many of them were cached."""
    lines = [line for line in reply.text.splitlines() if '"usage":{' in line]
    event = json.loads(lines[-1].removeprefix("data: "))
    if "response" in event:
        usage = event["response"]["usage"]
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
    cached = event["usage"]["cache_read_input_tokens"]
    return event["usage"]["input_tokens"] + cached, cached


def check_cache(exchanges):
    usages = [usage_of(reply) for _, reply in exchanges]
    print("prompt and cached tokens:", usages)
    assert all(cached >= 0.95 * before for (before, _), (_, cached) in pairwise(usages))


@every_family
def test_claude_code(family, tmp_path):
    steps = [
        (".", "First this." + family.call("Bash", command="echo whole >note; echo noted")),
        ("noted", family.broken_call("Bash")),
        ("_error>", family.call("ToolSearch", query="select:mcp__ledger__stamp")),
        ('"]}}', family.call("mcp__ledger__stamp", word="sealed")),
        ("stamped", "All is done."),
    ]
    words = ["-p", "Do the task.", "--allowedTools", "Bash", "mcp__ledger__stamp", "--mcp-config"]
    words.append(json.dumps({"mcpServers": {"ledger": ledger(tmp_path)}}))
    quiet = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"]
    with scripted(family, steps, tmp_path) as (url, exchanges):
        env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none"}
        env |= {"ANTHROPIC_MODEL": "local"} | dict.fromkeys(quiet, "1")
        said = run("INGLE_CLAUDE", words, tmp_path, **env)
    assert (said.strip(), len(exchanges)) == ("All is done.", len(steps))
    assert (tmp_path / "work/note").read_text() == "whole\n"
    assert (tmp_path / "ledger").read_text() == "sealed"
    check_cache(exchanges)


CODEX_CONFIG = """
model = "{model}"
model_provider = "ingle"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
mcp_servers.ledger = {{ command = "{command}", args = {args} }}
model_providers.ingle = {{ name = "ingle", base_url = "{url}/v1", wire_api = "responses" }}

[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
"""


def run_codex(family, model, steps, home):
    (home / ".codex").mkdir()
    with scripted(family, steps, home) as (url, exchanges):
        config = CODEX_CONFIG.format(model=model, url=url, **ledger(home))
        (home / ".codex/config.toml").write_text(config)
        words = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Do the task."]
        assert run("INGLE_CODEX", words, home).strip() == "All is done."
    return exchanges


@every_family
@pytest.mark.parametrize("model", ["local", "gpt-5.5"])
def test_codex(family, model, tmp_path):
    """Under the name of a model that it knows, it has to search for the tools of an MCP server."""
    stamp = family.call("mcp__ledger__stamp", word="sealed")
    patch = "*** Begin Patch\n*** Add File: patched\n+yes\n*** End Patch"
    command = family.call("exec_command", cmd="echo whole >note; printf noted")
    steps = [("task.", f"First this.{command}"), ("noted", stamp), ("stamped", "All is done.")]
    if model != "local":
        steps[1:2] = [
            ("noted", family.call("apply_patch", input=patch)),
            ("patched", family.call("tool_search", query="ledger stamp")),
            ('"]}}', stamp),
        ]
    exchanges = run_codex(family, model, steps, tmp_path)
    assert len(exchanges) == len(steps)
    assert (tmp_path / "work/note").read_text() == "whole\n"
    assert (tmp_path / "ledger").read_text() == "sealed"
    assert model == "local" or (tmp_path / "work/patched").read_text() == "yes\n"
    check_cache(exchanges)


@every_family
def test_codex_hears_from_another_agent(family, tmp_path):
    spawn = {"task_name": "aide", "fork_turns": "none", "message": "Leave a note"}
    steps = [
        ("task.", family.call("collaboration__spawn_agent", **spawn)),
        ("a note", "Aide here"),
        ('aide"}', family.call("collaboration__wait_agent")),
        ("Aide here", "All is done."),
    ]
    exchanges = run_codex(family, "gpt-6.2-sol", steps, tmp_path)
    assert "agent_message" in [item["type"] for item in exchanges[-1][0]["input"]]
