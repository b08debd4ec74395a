"""Decoding and resizing against Pillow, and audio against soundfile, soxr and Transformers."""

import io
import subprocess

import numpy as np
import pytest
import soundfile
import soxr
import transformers
from PIL import Image, ImageOps

from encoders.support import noise_picture, picture_file, sound_file
from support.programs import LIBEXEC

pytestmark = pytest.mark.sanitized

PICTURE = noise_picture(53, 38)


def drive(file, *arguments):
    result = subprocess.run([LIBEXEC / "media_driver", *map(str, arguments)], input=file, capture_output=True)
    assert result.returncode in (0, 2), result.stderr.decode(errors="replace")
    return result


def decode(file, *size):
    result = drive(file, "image", *size)
    assert result.returncode == 0, result.stderr
    return np.asarray(Image.open(io.BytesIO(result.stdout)))


def assert_as_pillow(file):
    assert np.array_equal(decode(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))


def with_alpha(mode):
    picture = PICTURE.convert(mode)
    picture.putalpha(noise_picture(53, 38, 1).convert("L"))
    return picture


def inks():
    return Image.merge("CMYK", [*PICTURE.split(), noise_picture(53, 38, 1).convert("L")])


FILES = {
    "jpeg": picture_file(PICTURE, "JPEG"),
    "jpeg-progressive": picture_file(PICTURE, "JPEG", progressive=True, subsampling=1),
    "jpeg-grey": picture_file(PICTURE.convert("L"), "JPEG"),
    "jpeg-cmyk": picture_file(inks(), "JPEG"),
    "jpeg-stray-bytes": picture_file(PICTURE, "JPEG")[:-2] + bytes(20) + b"\xff\xd9trailer",
    "png": picture_file(PICTURE),
    "png-alpha": picture_file(with_alpha("RGBA")),
    "png-grey-alpha": picture_file(with_alpha("LA")),
    "png-one-bit": picture_file(PICTURE.convert("1")),
    "png-palette": picture_file(PICTURE.quantize(13), transparency=2),
    "webp": picture_file(PICTURE, "WEBP"),
    "webp-lossless-alpha": picture_file(with_alpha("RGBA"), "WEBP", lossless=True),
    "webp-alpha": picture_file(with_alpha("RGBA"), "WEBP"),
}


@pytest.mark.parametrize("name", FILES)
def test_decoding(name):
    assert_as_pillow(FILES[name])


@pytest.mark.parametrize(("kind", "orientations"), [("JPEG", range(10)), ("PNG", [6]), ("WEBP", [7])])
def test_orientation(kind, orientations):
    for orientation in orientations:
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif.update({0x10F: "maker", 0x112: orientation})
        assert_as_pillow(picture_file(PICTURE, kind, exif=exif))


def test_sixteen_bit_grey_keeps_its_shades():
    grey = np.asarray(PICTURE.convert("L"))
    assert np.array_equal(decode(picture_file(Image.fromarray(grey.astype(np.uint16) * 257)))[..., 1], grey)


@pytest.mark.parametrize("resample", [Image.LANCZOS, Image.BILINEAR, Image.BICUBIC])
def test_resizing(resample):
    harsh = PICTURE.point(lambda value: 255 * (value % 2))
    for size in [(53, 38), (20, 38), (53, 9), (200, 171), (7, 90), (1, 1)]:
        assert np.array_equal(decode(picture_file(harsh), *size, resample), harsh.resize(size, resample))


@pytest.mark.parametrize("name", ["jpeg", "png", "webp"])
def test_damaged_images(name):
    file = FILES[name]
    for length in (13, 30, len(file) * 3 // 4):
        assert b"cannot be decoded" in drive(file[:length], "image").stderr
    random = np.random.default_rng(0)
    for _ in range(8):
        changed = np.frombuffer(file, np.uint8).copy()
        changed[random.integers(4, 200, 3)] = random.integers(0, 256, 3)
        drive(changed.tobytes(), "image")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_too_many_pixels(kind):
    file = picture_file(Image.new("L", (2100, 2000)), kind, lossless=True, method=0)
    assert b"2100 by 2000 pixels" in drive(file, "image").stderr


def tones(rate, seconds=1.3, channels=1):
    time = np.arange(int(rate * seconds))[:, None] / rate
    noise = np.random.default_rng(0).normal(0, 0.02, (len(time), channels))
    return (0.4 * np.sin(time * (1 + time) * 900 * np.arange(1, channels + 1)) + noise).astype(np.float32)


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels"),
    [("WAV", "PCM_16", 16000, 1), ("WAV", "ULAW", 8000, 1), ("FLAC", "PCM_24", 44100, 2), ("OGG", "VORBIS", 48000, 2)],
)
def test_audio(kind, subtype, rate, channels):
    file = sound_file(tones(rate, channels=channels), rate, kind, subtype)
    stored = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0].mean(1)
    found = np.frombuffer(drive(file, "audio").stdout, np.float32)
    np.testing.assert_allclose(found, soxr.resample(stored, rate, 16000), atol=1e-5)


def claiming_frames(flac, count):
    """Only a refusal by the header can see the length, since the sound is not there."""
    return flac[:22] + count.to_bytes(4, "big") + flac[26:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"\0\0\0\x18ftypM4A " * 9, b"not in a format"),
        (sound_file(np.zeros(0)), b"no sound"),
        (sound_file(np.array([0, np.nan])), b"not numbers"),
        (sound_file(np.zeros(9), 1), b"at 1 Hz"),
        (claiming_frames(sound_file(np.zeros(9), kind="FLAC", subtype="PCM_16"), 3601 * 16000), b"3600 seconds"),
        (claiming_frames(sound_file(np.zeros((9, 8)), 96000, "FLAC", "PCM_16"), 3000 * 96000), b"8 channels"),
    ],
    ids=["m4a", "empty", "nan", "rate", "long", "dense"],
)
def test_unusable_audio(file, cause):
    assert cause in drive(file, "audio").stderr


@pytest.mark.parametrize(("bins", "seconds"), [(80, 1.3), (128, 30)])
def test_spectrogram(bins, seconds):
    samples = tones(16000, seconds)[:, 0]
    expected = transformers.WhisperFeatureExtractor(bins)(samples, sampling_rate=16000).input_features[0]
    found = np.frombuffer(drive(sound_file(samples), "spectrogram", bins).stdout, np.float32).reshape(-1, bins)
    np.testing.assert_allclose(found.T, expected, atol=1e-3)
