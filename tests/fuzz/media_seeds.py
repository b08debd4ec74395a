"""Small images and recordings of each kind, and the requests of models that are not plain decoders."""

import base64
import io
import json

import numpy
import soundfile
from PIL import Image


def image(kind, mode="RGB", size=(5, 3), **options):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x112] = 6  # the orientation
    Image.radial_gradient("L").resize(size).convert(mode).save(file, kind, exif=exif, **options)
    return file.getvalue()


def sound(kind, subtype, rate=16000, frames=40, channels=1):
    file = io.BytesIO()
    soundfile.write(file, numpy.full((frames, channels), 0.25), rate, subtype, format=kind)
    return file.getvalue()


def form(**fields):
    lines = [b'multipart/form-data; charset=utf-8; boundary="x"\0']
    for name, value in fields.items():
        lines.append(f'--x\r\nContent-Disposition: form-data; filename="a;b"; name="{name}"\r\n\r\n'.encode())
        lines += [value if isinstance(value, bytes) else value.encode(), b"\r\n"]
    return b"".join([*lines, b"--x--\r\n"])


IMAGES = [
    image("JPEG"),
    image("JPEG", "CMYK", progressive=True),
    image("PNG", "RGBA", (30, 21)),
    image("PNG", "P", (1, 250)),
    image("PNG", "I;16"),
    image("WEBP"),
    image("WEBP", "RGBA", lossless=True),
]
SOUNDS = [
    sound("WAV", "PCM_16"),
    # Floats. Asked for those, libsndfile would write the time into the file.
    sound("WAV", "PCM_32", 44100, channels=2).replace(b"fmt \x10\0\0\0\1", b"fmt \x10\0\0\0\3"),
    sound("WAV", "PCM_U8", 1000, 900),
    sound("FLAC", "PCM_16", 8000, 7000),
    sound("AIFF", "PCM_24"),
]

PNG, WAV = (base64.b64encode(file).decode() for file in (image("PNG"), SOUNDS[0]))
URL = f"data:image/png;base64,{PNG}"


def turn(*parts):
    return [{"role": "user", "content": parts}]


REQUESTS = [
    ("vision", "/generate", {"text": ["<unk>a", "b"], "image_data": [[{"url": URL}], None]}),
    ("vision", "/generate", {"text": "<unk><unk>", "image_data": [PNG, "file:///a%20b.png"]}),
    ("vision", "/generate", {"text": "<unk>", "image_data": "https://u@a.invalid:1/b.png"}),
    ("vision", "/v1/chat/completions", {"messages": turn("a", {"type": "image_url", "image_url": {"url": URL}})}),
    ("vision", "/v1/responses", {"input": turn({"type": "input_image", "image_url": URL})}),
    (
        "vision",
        "/v1/messages",
        {"messages": turn({"type": "image", "source": {"type": "base64", "data": PNG}}), "max_tokens": 9},
    ),
    ("speech", "/generate", {"input_ids": [5], "audio_data": WAV}),
    ("speech", "/v1/audio/transcriptions", form(response_format="verbose_json", prompt=" a ", file=SOUNDS[0])),
    ("speech", "/v1/audio/translations", form(language="de", stream="true", temperature="0.5", file=SOUNDS[0])),
    ("embedder", "/v1/embeddings", {"input": ["a", [5], "b" * 40], "dimensions": 2, "encoding_format": "base64"}),
    ("embedder", "/encode", {"text": "a", "rid": "r"}),
    ("reranker", "/classify", {"input_ids": [[5]]}),
    ("reranker", "/v1/rerank", {"query": "q", "documents": ["a", "b"], "top_n": 1, "return_documents": True}),
]
MEDIA_SEEDS = {
    "image": IMAGES,
    "audio": SOUNDS,
    "encoder_request": [
        f"{model}\0{route}\0".encode() + (body if isinstance(body, bytes) else json.dumps(body).encode())
        for model, route, body in REQUESTS
    ],
}
