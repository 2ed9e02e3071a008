"""Models laid out as Ollama and LM Studio lay them out."""

import hashlib
import json


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def ollama_blob(store, data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return write(store / f"blobs/sha256-{hashlib.sha256(data).hexdigest()}", data)


def ollama_model(store, name, config=None, **layers):
    """`name` is NAME/TAG, with as much of HOST/OWNER before it as is not the default."""

    def describe(kind, data):
        blob = ollama_blob(store, data)
        digest = blob.name.replace("-", ":")
        return {"mediaType": kind, "digest": digest, "size": blob.stat().st_size}

    manifest = {
        "schemaVersion": 2,
        "config": describe("application/vnd.docker.container.image.v1+json", config or {}),
        "layers": [describe(f"application/vnd.ollama.image.{k}", v) for k, v in layers.items()],
    }
    defaults = ["registry.ollama.ai", "library"][: 3 - name.count("/")]
    return write(store.joinpath("manifests", *defaults, name), manifest)


def fingerprint(*folders):
    paths = [path for folder in folders for path in [folder, *folder.rglob("*")]]
    return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in paths}
