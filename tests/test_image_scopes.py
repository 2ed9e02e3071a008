"""One user cannot find out which images another has sent."""

from serving import CHAT, serve
from test_image_files import png
from test_server_images import ONE, about, body_of
from vision_checkpoints import seeing

# These leave room for no more new pixels, and the first of them fails to decode.
FILLING = [png(16000, 8000)] * 15 + [png(16000, 5000)]


def test_a_file_is_remembered_only_for_its_key_and_salt(tmp_path):
    keys = {"ann": "a1b2c3d4" * 4, "bob": "e5f6a7b8" * 4}
    (tmp_path / "keys").write_text("".join(f"{name} {key}\n" for name, key in keys.items()))
    flags = ["--api-key-file", tmp_path / "keys", "--device", "cpu", "--threads", 1]
    with serve(seeing("qwen3_vl"), *flags) as server:

        def send(name, *images, **more):
            body = body_of(CHAT, about(CHAT, *images)) | more
            return server.ask(CHAT, body, Authorization=f"Bearer {keys[name]}")

        assert send("ann", ONE).status == 200
        assert "cannot be decoded" in send("ann", ONE, *FILLING).text
        assert "pixels together" in send("bob", ONE, *FILLING).text
        assert "pixels together" in send("ann", ONE, *FILLING, cache_salt="other").text
