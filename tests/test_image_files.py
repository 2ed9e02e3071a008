"""Decoding and resizing, against Pillow."""

import io
import itertools
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from support import converse

LOSSLESS = {"lossless": True, "exact": True}


def noise(mode="RGB", size=(37, 22), seed=0):
    count = len(Image.new(mode, size).tobytes())
    return Image.frombytes(mode, size, np.random.default_rng(seed).bytes(count))


def saved(picture, kind, **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def pillows(data):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture).convert("RGB")


def chunk(name, data=b""):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png(width, height, depth=8, colour=2, rows=b"", interlaced=0, after=b""):
    head = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlaced)
    body = chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows)) + after + chunk(b"IEND")
    return b"\x89PNG\r\n\x1a\n" + body


def filtered(rows):
    return b"".join(b"\0" + row.tobytes() for row in rows if row.size)


def interlaced(picture):
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    pixels = np.asarray(picture)
    rows = b"".join(filtered(pixels[y::dy, x::dx]) for y, x, dy, dx in [*passes, (1, 0, 2, 1)])
    return png(*picture.size, colour=6, rows=rows, interlaced=1)


def deep(channels, colour):
    levels = np.random.default_rng(1).integers(0, 2**16, (9, 14, channels)).astype(">u2")
    return png(14, 9, 16, colour, filtered(levels))


def exif(orientation, endian=">"):
    tags = Image.Exif()
    tags.endian = endian
    tags.update({0x10F: "A maker", 0x112: orientation})
    return tags.tobytes()


def with_palette(colours=256):
    return noise().quantize(colours)


def with_text(key, text):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, text)
    return info


def animation(kind, **options):
    first = Image.new("RGBA", (40, 30))
    first.paste(noise("RGBA", (20, 10)), (6, 8))
    return saved(first, kind, save_all=True, append_images=[noise("RGBA", (40, 30))], **options)


def as_ycck(data):
    at = data.index(b"Adobe") + 11
    return data[:at] + b"\2" + data[at + 1 :]


def every_alpha():
    level, alpha = np.meshgrid(np.arange(256, dtype="u1"), np.arange(256, dtype="u1"))
    return Image.fromarray(np.dstack([level, alpha]))


JPEG, PNG = saved(noise(), "JPEG"), saved(noise(), "PNG")
PROGRESSIVE = saved(noise(), "JPEG", progressive=True)
XMP = '<rdf:Description tiff:Orientation="6"/>'
FILES = {
    "jpeg": JPEG,
    "jpeg-444": saved(noise(), "JPEG", subsampling=0),
    "jpeg-422-restarts": saved(noise(), "JPEG", subsampling=1, restart_marker_blocks=2),
    "jpeg-grey": saved(noise("L"), "JPEG"),
    "jpeg-rgb": saved(noise(), "JPEG", keep_rgb=True),
    "jpeg-cmyk": saved(noise("CMYK"), "JPEG"),
    "jpeg-ycck": as_ycck(saved(noise("CMYK"), "JPEG")),
    "jpeg-progressive": PROGRESSIVE,
    "jpeg-with-a-video": JPEG + b"\0\0\0\x18ftypmp42" + b"\xff\xda\0\2" * 100,
    "jpeg-stereo": saved(noise(), "MPO", save_all=True, append_images=[noise(size=(9, 9))]),
    "jpeg-thumbnail": saved(noise(), "JPEG", exif=exif(1) + saved(noise(size=(8, 8)), "JPEG")),
    "jpeg-padded": JPEG.replace(b"\xff\xda", b"\0\0\xff\xff\xda", 1),
    "jpeg-xmp": saved(noise(), "JPEG", xmp=XMP.encode()),
    "jpeg-exif-over-xmp": saved(noise(), "JPEG", exif=exif(1), xmp=XMP.encode()),
    "jpeg-bad-orientation": saved(noise(), "JPEG", exif=exif(9)),
    "png": PNG,
    "png-1-bit": saved(noise("1"), "PNG"),
    "png-grey": saved(noise("L"), "PNG"),
    "png-grey-key": saved(noise("L"), "PNG", transparency=7),
    "png-rgb-key": saved(noise(), "PNG", transparency=noise().getpixel((3, 3))),
    "png-every-alpha": saved(every_alpha(), "PNG"),
    "png-palette": saved(with_palette(), "PNG"),
    "png-palette-alpha": saved(with_palette(4), "PNG", bits=2, transparency=b"\0\x80"),
    "png-16": deep(3, 2),
    "png-16-alpha": deep(4, 6),
    "png-16-grey-alpha": deep(2, 4),
    "png-interlaced": interlaced(noise("RGBA", (37, 21))),
    "png-wide": saved(noise(size=(30000, 2)), "PNG"),
    "png-gamma": PNG[:33] + chunk(b"gAMA", struct.pack(">I", 100000)) + PNG[33:],
    "png-late-exif": PNG[:-12] + chunk(b"eXIf", exif(8)[6:]) + PNG[-12:],
    "png-xmp": saved(noise(), "PNG", pnginfo=with_text("XML:com.adobe.xmp", XMP)),
    "png-animated": animation("PNG"),
    "webp": saved(noise(), "WEBP"),
    "webp-alpha": saved(noise("RGBA"), "WEBP"),
    "webp-lossless": saved(noise("RGBA"), "WEBP", **LOSSLESS),
    "webp-animated": animation("WEBP", lossless=True),
} | {
    f"{kind}-{turn}": saved(noise(), kind, exif=exif(turn, "<>"[turn % 2]))
    for kind in ("JPEG", "PNG", "WEBP")
    for turn in range(1, 9)
}


@pytest.fixture
def opened(tmp_path):
    """Each call is one process; an argument is a file, or a list of them to open together."""
    numbers = itertools.count()

    def store(data):
        path = tmp_path / str(next(numbers))
        path.write_bytes(data)
        return str(path)

    def ask(*groups, options=None):
        lists = [[store(it) for it in (g if isinstance(g, list) else [g])] for g in groups]
        more = options or [{}] * len(lists)
        requests = [{"files": files} | extra for files, extra in zip(lists, more, strict=True)]
        replies = converse("image_driver", requests)
        for files, reply in zip(lists, replies, strict=True):
            if "images" in reply:
                reply |= reply["images"][0] | {"pixels": Path(f"{files[0]}.rgb").read_bytes()}
        return replies

    return ask


def test_files_decode_as_in_pillow(opened):
    wrong = []
    for name, reply in zip(FILES, opened(*FILES.values()), strict=True):
        expected = pillows(FILES[name])
        found = (reply.get("width"), reply.get("height")), reply.get("pixels")
        if found != (expected.size, expected.tobytes()):
            wrong.append((name, reply.get("error")))
    assert not wrong


def test_sixteen_bits_of_grey_are_scaled_where_pillow_would_clip_them(opened):
    picture = noise("I;16")
    expected = (np.asarray(picture) >> 8).astype("u1").repeat(3)
    assert opened(saved(picture, "PNG"))[0]["pixels"] == expected.tobytes()


def test_resizing_gives_pillows_levels(opened):
    random = np.random.default_rng(0)
    cases = [
        ([int(random.choice([1, 16, *random.integers(2, 150, 4)])) for _ in range(4)], at % 6)
        for at in range(300)
    ]
    pictures = [noise(size=(sizes[0], sizes[1])) for sizes, _ in cases]
    options = [{"raw": sizes[:2], "resize": [*sizes[2:], kind]} for sizes, kind in cases]
    replies = opened(*(picture.tobytes() for picture in pictures), options=options)
    for picture, (sizes, kind), reply in zip(pictures, cases, replies, strict=True):
        assert reply["pixels"] == picture.resize(sizes[2:], kind).tobytes(), (sizes, kind)


def test_the_digest_is_of_the_size_and_the_pixels(opened):
    rows, other = noise().tobytes(), noise()
    other.putpixel((36, 21), (0, 0, 0))
    turned = saved(noise().transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif(6))
    files = [PNG, PNG, saved(noise(), "WEBP", **LOSSLESS), turned, saved(other, "PNG"), rows, rows]
    options = [{}] * 5 + [{"raw": [37, 22]}, {"raw": [22, 37]}]
    digests = [reply["digest"] for reply in opened(*files, options=options)]
    assert [digests.index(digest) for digest in digests] == [0, 0, 0, 0, 4, 0, 6]


def test_other_formats_are_named(opened):
    kinds = ["GIF", "BMP", "TIFF", "PDF", "ICO", "PPM", "QOI", "AVIF"]
    files = {kind: saved(noise(), kind) for kind in kinds} | {
        "JPEG 2000": saved(noise(), "JPEG2000"),
        "HEIC": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
        "JPEG XL": b"\0\0\0\x0cJXL \r\n\x87\n",
        "SVG": b'\xef\xbb\xbf<?xml version="1.0"?>\n<svg xmlns=""/>',
        "HTML": b"<!DOCTYPE html><html><svg/>",
        "no format": b"hello",
        "empty": b"",
    }
    for name, reply in zip(files, opened(*files.values()), strict=True):
        assert name in reply["error"]


@pytest.mark.parametrize("name", ["jpeg", "jpeg-progressive", "png", "webp", "webp-animated"])
def test_a_cut_file_is_refused(opened, name):
    data = FILES[name]
    sizes = [*range(12, len(data), 29), len(data) - 2, data.rfind(b"\xff\xda") % len(data)]
    for reply in opened(*(data[:size] for size in sizes)):
        assert "cannot be decoded: it ends too soon" in reply["error"]


def test_a_damaged_file_is_refused(opened):
    lossless = FILES["webp-lossless"]
    files = [
        JPEG[:-200] + JPEG[-2:],
        PNG[:100] + b"junk" + PNG[104:],
        png(4, 4, rows=bytes(13)),
        png(0, 4),
        png(1, 1, rows=bytes(50_000_000)),
        lossless[:30] + bytes(len(lossless) - 30),
    ]
    assert all("cannot be decoded" in reply["error"] for reply in opened(*files))


def test_limits_are_checked_before_anything_is_decoded(opened):
    """None of these files has its pixels."""
    frame, scan = JPEG.index(b"\xff\xc0") + 5, PROGRESSIVE[PROGRESSIVE.rfind(b"\xff\xda") : -2]
    cases = [
        (png(16000, 8001), "16000 by 8001 pixels"),
        (png(1_000_001, 1), "1000000 a side"),
        (JPEG[:frame] + b"\xff" * 4 + JPEG[frame + 4 :], "65535 by 65535"),
        (PROGRESSIVE[:-2] + scan * 60 + b"\xff\xd9", "more than 64 scans"),
        (PNG + bytes(64_000_000), "the limit is 64000000"),
        ([png(16000, 8000)] * 16, "more than 2000000000 pixels together"),
    ]
    for (_, words), reply in zip(cases, opened(*(data for data, _ in cases)), strict=True):
        assert words in reply["error"] and reply["status"] == "a limit was exceeded"


def test_a_file_that_was_seen_before_counts_for_nothing(opened):
    """The others leave room for no more pixels, and the first of them fails to decode."""
    others = [png(16000, 8000)] * 15 + [png(16000, 5000)]
    new, _, seen = opened([PNG, *others], PNG, [PNG, *others])
    assert "pixels together" in new["error"]
    assert "cannot be decoded" in seen["error"] and seen["fault"] == 1


@pytest.mark.parametrize("size, words", [([3, 3], "27 bytes"), ([-2, -2], "positive")])
def test_raw_rows_must_have_their_size(opened, size, words):
    assert words in opened(bytes(12), options=[{"raw": size}])[0]["error"]
