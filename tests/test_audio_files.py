"""Sound files against the tones that FFmpeg put in them, and features against transformers'."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import INGLE, attempt, cached, driver, output, slow_but_for
from whispers import RATE, VERSION, random_whisper, read_wav, warble, write_wav

# A file's name, and FFmpeg's options for it.
EXACT = {
    "plain.wav": "",
    "stereo.wav": "-ar 44100 -ac 2 -c:a pcm_s24le",
    "floats.wav": "-ar 96000 -c:a pcm_f32le",
    "odd.wav": "-ar 11025 -rf64 always",
    "stereo.flac": "-ar 48000 -ac 2",
    "flac.oga": "-c:a flac",
    "plain.aiff": "-ar 22050",
    "alac.m4a": "-ar 44100 -c:a alac",
}
LOSSY = {
    "phone.wav": "-ar 8000 -c:a pcm_mulaw",
    "vorbis.ogg": "-ar 44100 -c:a libvorbis",
    "voice.opus": "",
    "tagged.mp3": "-ar 44100 -ac 2 -metadata title=Tone",
    "bare.mp3": "-ar 8000 -q:a 2 -write_xing 0 -id3v2_version 0",
    "memo.m4a": "-ar 44100 -ac 2",
    "safari.mp4": "-ar 48000 -movflags frag_keyframe+empty_moov",
    "chrome.webm": "-live 1",
    "stream.aac": "",
}
TONE = np.sin(2 * np.pi * 440 * np.arange(RATE) / RATE) / 2


@pytest.fixture(scope="module")
def files():
    def write(folder):
        folder.mkdir()
        words = [[*options.split(), folder / name] for name, options in (EXACT | LOSSY).items()]
        film = [
            "-map",
            "1:v",
            "-map",
            "0:a",
            folder / "film.mkv",
            "-map",
            "1:v",
            folder / "mute.mkv",
        ]
        inputs = [
            "-i",
            write_wav(folder / "tone.wav", TONE),
            "-f",
            "lavfi",
            "-i",
            "color=d=1:s=16x16",
        ]
        output("ffmpeg", *inputs, *(word for it in words for word in ["-vn", *it]), *film)

    return cached(f"audio-{VERSION}-{len(str(EXACT | LOSSY))}", write)


@pytest.fixture
def decode(tmp_path):
    def run(data, **request):
        path = tmp_path / "sound"
        path.write_bytes(data.read_bytes() if isinstance(data, Path) else data)
        done = attempt(driver("audio_driver"), stdin=json.dumps({"path": str(path)} | request))
        assert (done.returncode, done.stderr) == (0, "")  # no codec prints
        return json.loads(done.stdout).get("error") or np.fromfile(f"{path}.out", "float32")

    return run


def loudness(samples):
    """Of the tone, in the middle of a second."""
    middle = samples[RATE // 4 : RATE * 3 // 4]
    return abs(np.fft.rfft(middle)[220]) * 2 / len(middle)


@pytest.mark.parametrize("name", slow_but_for(EXACT, ["stereo.wav", "flac.oga"]))
def test_lossless_files_give_the_samples_back(name, files, decode):
    samples = decode(files / name)
    gain = 0.5**0.5 if "stereo" in name else 1  # as FFmpeg spreads one channel over two
    assert abs(len(samples) - RATE) <= 1
    assert abs(samples[200:-200][:15000] - TONE[200:15200] * gain).max() < 2e-4


@pytest.mark.parametrize(
    "name", slow_but_for([*LOSSY, "film.mkv"], ["tagged.mp3", "memo.m4a", "chrome.webm"])
)
def test_lossy_files_give_the_tone_back(name, files, decode):
    samples = decode(files / name)
    assert RATE * 0.99 < len(samples) < RATE * 1.3
    gain = 0.5**0.5 if "-ac 2" in LOSSY.get(name, "") else 1
    assert loudness(samples) == pytest.approx(gain / 2, rel=0.07)


def test_channels_are_averaged(decode, tmp_path):
    channels = np.random.default_rng(0).uniform(-1, 1, (5000, 7))
    samples = decode(write_wav(tmp_path / "seven.wav", channels))
    assert abs(samples - channels.mean(1)).max() < 1e-4


def test_what_is_too_high_for_the_rate_is_removed(decode):
    high = np.sin(2 * np.pi * 15560 * np.arange(48000) / 48000)  # which would fold onto the tone
    assert loudness(decode(high.astype("float32").tobytes(), raw=48000)) < 1e-4


@pytest.mark.parametrize("names", ["vorbis.ogg voice.opus", "tagged.mp3 bare.mp3"])
def test_files_that_were_joined_are_heard_to_the_end(names, files, decode):
    samples = decode(b"".join((files / name).read_bytes() for name in names.split()))
    assert len(samples) >= 2 * RATE - 2 and loudness(samples[-RATE:]) > 0.45


@pytest.mark.parametrize(
    "name", ["plain.wav", "stereo.flac", "tagged.mp3", "stream.aac", "chrome.webm"]
)
def test_a_recording_that_was_cut_off_gives_what_it_has(name, files, decode):
    data = (files / name).read_bytes()
    assert RATE * 0.5 < len(decode(data[: len(data) * 4 // 5])) < RATE


def test_wrong_sizes_and_stray_tags_lose_nothing(files, decode):
    wav, flac = (files / "tone.wav").read_bytes(), (files / "stereo.flac").read_bytes()
    for size in bytes(4), b"\xff" * 4:
        assert (decode(wav[:40] + size + wav[44:]) == decode(wav)).all()
    tagged = b"ID3\4\0\0\0\0\1\0" + bytes(128) + flac + b"TAG".ljust(128)
    assert (decode(tagged) == decode(flac)).all()


def test_ffmpeg_reads_the_ogg_that_libsndfile_cannot_to_its_end(decode, tmp_path):
    output("ffmpeg", "-i", warble(30), "-c:a", "libspeex", "-q:a", 4, tmp_path / "speex.ogg")
    assert len(decode(tmp_path / "speex.ogg")) == pytest.approx(30 * RATE, rel=0.01)


def test_an_mp3_may_begin_in_the_middle_of_a_frame(files, decode):
    assert RATE * 0.7 < len(decode((files / "tagged.mp3").read_bytes()[1000:])) < RATE


def test_bad_files_are_refused_by_cause(files, decode, tmp_path):
    noise = np.random.default_rng(0).bytes(200000)
    flac = (files / "stereo.flac").read_bytes()
    playlist = f"ffconcat version 1.0\nfile '{files / 'tone.wav'}'\n".encode()
    for data, request, words in [
        (b"", {}, "is empty"),
        (noise, {}, "no format that ingle knows"),
        (playlist, {}, "no format that ingle knows"),
        (b"fLaC" + noise, {}, "the FLAC file cannot be decoded"),
        (flac[:20000] + noise + flac[20000:], {}, "the FLAC file cannot be decoded"),
        ((files / "memo.m4a").read_bytes()[:2000], {}, "the M4A or MP4 file cannot be decoded"),
        (files / "mute.mkv", {}, "has no sound"),
        (write_wav(tmp_path / "slow.wav", TONE, 999), {}, "999 samples a second"),
        (write_wav(tmp_path / "wide.wav", np.zeros((9, 257))), {}, "257 channels"),
        (np.float32("nan").tobytes(), {"raw": RATE}, "not a number"),
        (bytes(4 * 101000), {"raw": 1000}, "limit of 100 seconds"),
    ]:
        assert words in decode(data, **request)


def test_without_ffmpeg_the_error_says_so(files, tmp_path):
    for release in range(58, 70):
        stand_in = tmp_path / f"libavformat.so.{release}"  # which has none of its functions
        stand_in.symlink_to(driver("fake-driver") / "libcuda.so.1")
    command = [INGLE, "transcribe", random_whisper(), files / "memo.m4a", "--device", "cpu"]
    done = attempt(*command, env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert done.returncode == 1 and "install FFmpeg, or convert" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "seconds, bands, firsts",
    [(0.3, 80, [0, 900]), (30.0124, 128, [0, 3000]), (61.5, 80, [0, 2, 2990, 5990])],
)
def test_features_are_transformers(seconds, bands, firsts, decode):
    from transformers import WhisperFeatureExtractor

    def extract(**options):
        made = WhisperFeatureExtractor(bands)(samples, sampling_rate=RATE, **options)
        return made.input_features[0].T

    samples = read_wav(warble(seconds))
    whole = extract(truncation=False, padding="longest")
    assert abs(decode(warble(seconds), bands=bands) - whole.ravel()).max() < 3e-4
    padded = np.pad(whole if seconds > 30 else extract(), [(0, 3000), (0, 0)])
    wanted = np.stack([padded[first : first + 3000] for first in firsts])
    assert abs(decode(warble(seconds), bands=bands, windows=firsts) - wanted.ravel()).max() < 3e-4
