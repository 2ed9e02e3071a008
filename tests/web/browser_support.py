"""What the tests of the WebAssembly build share."""

import shutil

from library import library
from support import cached, real_model

QUESTION = "Naïve cafés, 東京 and 🦊: " + "which of them comes first, and why? " * 2
GREEDY = {"temperature": 0, "maxTokens": 12, "ignoreEos": True}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def real_folder():
    """A browser does not follow the links that the model cache is made of."""
    source = real_model()
    return cached(f"unlinked-{source.name}", lambda folder: shutil.copytree(source, folder))


def native_answer(folder, question=QUESTION, tokens=GREEDY["maxTokens"], **loading):
    with library(folder, **{"device": "cpu"} | loading) as api:
        return api.chat(question, temperature=0, max_tokens=tokens, ignore_eos=True)
