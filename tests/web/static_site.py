"""What `make web` builds, on a static host with no special headers, and the module from Python."""

import contextlib
import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WEB_BUILD = Path(__file__).resolve().parents[2] / "build-web"
WEBGPU = "--enable-unsafe-webgpu"  # without a GPU, the adapter is then SwiftShader

OPEN = """async () => {
  window.ingle = await import("/site/engine/ingle.js");
  document.body.innerHTML = '<input type="file" webkitdirectory>';
  window.collect = async (events) => {
    const answer = { tokens: [], text: "" };
    for await (const event of events)
      if (event.type === "token") answer.tokens.push(event.token);
      else if (event.type === "text") answer.text += event.text;
      else if (event.type === "finish") Object.assign(answer, event);
    return answer;
  };
}"""
LOAD = """async ([id, options]) => {
  window.model?.close();
  window.progress = [];
  const source = id ?? document.querySelector("input").files;
  const onProgress = (each) => progress.push(each);
  window.model = await ingle.load(source, { ...options, onProgress });
  return model.info;
}"""


class Refused(Exception):
    """Reads "<code>: <message>"."""


class Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextlib.contextmanager
def host():
    """Yields the address of build-web. The site is below it, as it may be on any host."""
    assert (WEB_BUILD / "site").exists(), "run `make web` first"
    handler = functools.partial(Handler, directory=WEB_BUILD)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Engine:
    """A tab in which `ingle` is the module, and `model` what was last loaded."""

    def __init__(self, page, address):
        self.page = page
        page.goto(f"{address}/site/engine/")
        page.evaluate(OPEN)

    def run(self, function, argument=None):
        result = self.page.evaluate(
            f"""async (argument) => {{
              try {{ return {{ value: await ({function})(argument) }}; }}
              catch (error) {{ return {{ error: `${{error.code}}: ${{error.message}}` }}; }}
            }}""",
            argument,
        )
        if "error" in result:
            raise Refused(result["error"])
        return result.get("value")

    def load(self, source, **options):
        """From a folder's Path, or by id."""
        if isinstance(source, Path):
            self.page.set_input_files("input", source)
        return self.run(LOAD, [None if isinstance(source, Path) else source, options])

    def chat(self, question, **options):
        messages = [{"role": "user", "content": question}]
        return self.run("(all) => collect(model.chat(...all))", [messages, options])

    def generate(self, prompt, **options):
        return self.run("(all) => collect(model.generate(...all))", [prompt, options])
