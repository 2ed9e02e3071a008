"""Attachments on the chat page: text, PDF files and images; picked, pasted and dropped."""

import base64
import io
import json
import zlib

import pytest
from PIL import Image
from playwright.sync_api import expect

import chromium
from chat_page import Chat
from puppets import asked, puppet
from seeing import QUESTION, WORD, seeing_model
from seeing import picture as picture_of_word
from serving import CHAT, serve, until

MODELS = {"data": [{"id": "seer", "sees_images": True}, {"id": "reader", "sees_images": False}]}
ANSWER = 'data: {"choices": [{"delta": {"content": "Seen."}}]}\n\ndata: [DONE]\n\n'
# Gives the element an event of that type, with files as [name, type, bytes], and texts by type.
HAND_OVER = """(element, [type, files, texts]) => {
    const data = new DataTransfer();
    for (const [name, type, bytes] of files)
        data.items.add(new File([new Uint8Array(bytes)], name, { type }));
    for (const each of Object.entries(texts)) data.setData(...each);
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    const Kind = type === "paste" ? ClipboardEvent : DragEvent;
    return element.dispatchEvent(new Kind(type, options));
}"""
SAVED_IMAGES = """() => new Promise((resolve) => {
    indexedDB.open("ingle.images").onsuccess = ({ target }) => {
        const request = target.result.transaction("images").objectStore("images").count();
        request.onsuccess = () => resolve(request.result);
    };
})"""


@pytest.fixture(scope="module")
def server():
    with serve(puppet({asked(): "Hello."})) as running:
        yield running


def open_chat(page, server):
    """Its models are stand-ins, and `sent` has the messages of each request."""
    sent = []

    def answer(route):
        sent.append(route.request.post_data_json["messages"])
        route.fulfill(body=ANSWER)

    page.route("**/v1/models", lambda route: route.fulfill(json=MODELS))
    page.route(f"**{CHAT}", answer)
    chat = Chat(page, server.url)
    page.locator(".picker").wait_for()
    chat.sent = sent
    return chat


@pytest.fixture
def chat(page, server):
    return open_chat(page, server)


def picture(kind, size=(40, 20), **options):
    """Its left half is red."""
    image, file = Image.new("RGB", size, "blue"), io.BytesIO()
    image.paste("red", (0, 0, size[0] // 2, size[1]))
    image.save(file, kind, **options)
    return file.getvalue()


def images_in(message):
    urls = [part["image_url"]["url"] for part in message["content"] if "image_url" in part]
    return [base64.b64decode(url.split(",")[1]) for url in urls]


def pdf(*pages):
    """It would run a script and fetch a file, if its reader let it."""
    font = b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = b" ".join(b"%d 0 R" % (3 + 2 * i) for i in range(len(pages)))
    script = b"/S/JavaScript/JS(app.alert(1))/Next<</S/URI/URI(http://localhost:9/)>>"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R/OpenAction<<%s>>>>" % script,
        b"<</Type/Pages/Count %d/Kids[%s]/MediaBox[0 0 600 800]>>" % (len(pages), kids),
    ]
    for lines in pages:
        shown = b"".join(b"(%s) Tj 0 -20 Td " % line for line in lines)
        data = zlib.compress(b"BT /F 12 Tf 50 700 Td %sET" % shown)
        objects += [
            b"<</Type/Page/Parent 2 0 R/Contents %d 0 R%s>>" % (len(objects) + 2, font),
            b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(data), data),
        ]
    file, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    trailer = b"trailer<</Root 1 0 R/Size %d>>\nstartxref\n%d\n%%%%EOF\n"
    return file + table + trailer % (len(objects) + 1, len(file))


def test_text_and_pdf_files_become_text(chat, profile, server):
    addresses = []
    profile.on("request", lambda request: addresses.append(request.url))
    chat.page.on("dialog", lambda dialog: pytest.fail(dialog.message))
    for name, data, complaint in [
        ("a.zip", b"PK\x03\x04\x00\x00", "not text, a PDF or an image"),
        ("a.txt", "Olá".encode("cp1252"), "not valid UTF-8"),
        ("a.txt", b" \n", "it is empty"),
        ("a.pdf", b"%PDF-1.4 and no more", "damaged PDF"),
        ("scan.pdf", pdf([]), "attach its pages as images"),
        ("a.png", picture("PNG")[:30], "it is damaged"),
    ]:
        chat.attach({name: data})
        expect(chat.toast).to_contain_text(complaint)
    expect(chat.tray).to_have_count(0)
    chat.attach(
        {
            "<b>.md": b"\xef\xbb\xbf```\r\nx\r\n```\r\n",
            "notes": "\ufeffOlá".encode("utf-16-le"),
            "paper": pdf([b"<img src=x> One", b"Two"], [b"Three"]),
        }
    )
    chat.say("Compare")
    assert chat.sent[0][0]["content"] == (
        "<b>.md:\n````\n```\nx\n```\n````\n\nnotes:\n```\nOlá\n```\n\n"
        "paper:\n```\n<img src=x> One\nTwo\n\nThree\n```\n\nCompare"
    )
    chat.page.reload()
    chat.page.get_by_role("button", name="paper").press("Enter")
    expect(chat.page.locator("dialog pre")).to_contain_text("<img src=x> One")
    assert all(address.startswith(f"{server.url}/") for address in addresses)
    assert not any("katex" in address or "highlight" in address for address in addresses)


def test_a_long_paste_folds_and_unfolds(chat):
    long, cells = "A line.\n" * 600, {"text/plain": "1\t2", "text/html": "<table>"}
    assert chat.input.evaluate(HAND_OVER, ["paste", [["image.png", "image/png", []]], cells])
    assert not chat.input.evaluate(HAND_OVER, ["paste", [], {"text/plain": long}])
    expect(chat.tray).to_contain_text(["600 lines"])
    chat.page.reload()
    chat.page.get_by_role("button", name="Pasted text 600").click()
    chat.button("Put it in the message").click()
    expect(chat.input).to_have_value(long)
    expect(chat.tray).to_have_count(0)


def test_images_are_sent_saved_exported_and_deleted(chat, browser, server):
    page, png, webp = chat.page, picture("PNG"), picture("WEBP")
    turned = Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    chat.attach({"photo.jpg": picture("JPEG", (4000, 2200), exif=turned), "a.gif": picture("GIF")})
    chat.input.evaluate(HAND_OVER, ["paste", [["pasted.png", "image/png", list(png)]], {}])
    for event in ("dragover", "drop"):
        expect(page.locator(".drop")).to_be_visible(visible=event == "drop")
        chat.input.evaluate(HAND_OVER, [event, [["misnamed.jpg", "", list(webp)]], {}])
    expect(chat.tray.locator("img")).to_have_count(4)
    page.get_by_label("Model", exact=True).select_option("reader")
    expect(page.locator(".box")).to_contain_text("reader cannot see images")
    expect(chat.button("Send")).to_be_disabled()
    chat.attach({"more.png": png})
    expect(chat.toast).to_contain_text("more.png was not attached: reader cannot see images")
    page.get_by_label("Model", exact=True).select_option("seer")
    chat.say("")
    photo, gif, *exact = images_in(chat.sent[0][0])
    assert exact == [png, webp] and gif.startswith(b"\x89PNG")
    with Image.open(io.BytesIO(photo)) as upright:
        assert upright.width < upright.height < 4000 and upright.getpixel((1400, 9))[0] > 200
    assert "base64" not in json.dumps(chat.saved())
    page.reload()
    expect(page.get_by_alt_text("pasted.png")).to_have_js_property("naturalWidth", 40)
    chat.say("Again")
    assert chat.sent[1][0] == chat.sent[0][0]
    export = chat.export()
    with chromium.profile(browser) as profile:
        other = open_chat(profile.new_page(), server)
        other.load(export)
        other.titles.click()
        other.say("More")
        assert other.sent[0][0] == chat.sent[0][0]
        export["conversations"][0]["messages"][0]["attachments"][0]["data"] = "http://localhost:9/"
        other.load(export)
        expect(other.toast).to_contain_text('has no valid "data"')
    chat.titles.hover()
    chat.button("Delete").click()
    until(lambda: page.evaluate(SAVED_IMAGES) == 0)
    chat.button("Undo").click()
    until(lambda: page.evaluate(SAVED_IMAGES) == 4)


def test_an_image_that_was_refused_does_not_spoil_the_next_question(chat):
    chat.attach({"a.png": picture("PNG")})
    chat.say("First")
    chat.page.get_by_label("Model", exact=True).select_option("reader")
    refusal = {"error": {"message": "it reads only text"}}
    chat.page.route(f"**{CHAT}", lambda route: route.fulfill(status=400, json=refusal), times=1)
    chat.button("Regenerate").click()
    expect(chat.last).to_contain_text("reads only text")
    chat.say("Second")
    note = "[An image was here, and is left out.]"
    assert chat.sent[-1] == [{"role": "user", "content": f"{note}\n\nFirst\n\nSecond"}]


def test_an_export_is_split_into_files_that_can_be_imported(chat):
    files = chat.page.evaluate(
        """async (conversations) => {
            const { writeExports } = await import("/page/conversation.js");
            return Promise.all(writeExports(conversations, 1000).map((file) => file.text()));
        }""",
        [{"title": letter * 300} for letter in "abcde"],
    )
    titles = [[each["title"][0] for each in json.loads(file)["conversations"]] for file in files]
    assert titles == [["a", "b"], ["c", "d"], ["e"]] and max(map(len, files)) <= 1000


def test_a_real_model_reads_a_word(page):
    with serve(seeing_model(), "--temperature", "0", "--max-model-len", "512") as server:
        chat = Chat(page, server.url)
        page.locator(".picker").wait_for()
        chat.set(Max_tokens=12)
        chat.attach({"word.png": picture_of_word()})
        assert WORD in chat.say(QUESTION).upper()
