"""A real model reads a word from a picture, through each client."""

import sys

import pytest

from seeing import QUESTION, WORD, data_url, encoded, picture, seeing_model
from serving import serve, user
from support import BUILD, ROOT, output

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    """Its prefix cache has the picture after the first question."""
    flags = ["--device", "cpu", "--temperature", 0, "--max-tokens", 12]
    with serve(seeing_model(), *flags) as running:
        yield running


def through_chat(url):
    import openai

    image = {"type": "image_url", "image_url": {"url": data_url(picture())}}
    messages = user([image, {"type": "text", "text": QUESTION}])
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    return client.chat.completions.create(model="any", messages=messages).choices[0].message.content


def through_responses(url):
    import openai

    image = {"type": "input_image", "image_url": data_url(picture())}
    items = user([image, {"type": "input_text", "text": QUESTION}])
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    return client.responses.create(model="any", input=items).output_text


def through_messages(url):
    import anthropic

    source = {"type": "base64", "media_type": "image/png", "data": encoded(picture())}
    messages = user([{"type": "image", "source": source}, {"type": "text", "text": QUESTION}])
    client = anthropic.Anthropic(base_url=url, api_key="none")
    return client.messages.create(model="any", max_tokens=12, messages=messages).content[0].text


def through_ollama(url):
    import ollama

    messages = [{"role": "user", "content": QUESTION, "images": [picture()]}]
    return ollama.Client(url, trust_env=False).chat("any", messages).message.content


def test_through_each_protocol(server):
    for ask in through_chat, through_responses, through_messages, through_ollama:
        assert WORD in ask(server.url).upper(), ask


def test_through_python(tmp_path):
    (tmp_path / "word.png").write_bytes(picture())
    program = (
        "import sys, ingle\n"
        "model, path, question = sys.argv[1:]\n"
        "parts = [{'type': 'image', 'image': path}, {'type': 'text', 'text': question}]\n"
        "with ingle.LLM(model, device='cpu') as llm:\n"
        "    params = ingle.SamplingParams(temperature=0, max_tokens=12)\n"
        "    print(llm.chat([{'role': 'user', 'content': parts}], params).text)"
    )
    env = {"PYTHONPATH": str(ROOT / "python"), "INGLE_LIBRARY_FOLDER": str(BUILD)}
    words = [seeing_model(), tmp_path / "word.png", QUESTION]
    assert WORD in output(sys.executable, "-c", program, *words, env=env).upper()
