"""The files and URLs that clients send as images."""

import base64
import http.server
import struct
import threading
import zlib

import httpx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from kvrelay import ContextLengthError, InvalidRequestError
from kvrelay_chaos import tiny_models
from kvrelay_common.cuts import Cuts, tile_tokens
from kvrelay_worker.engine.projector import Projector
from kvrelay_worker.images.files import read_pixels
from pictures import asking, image_drift, noise, saved
from support import CHECKED, TOLERANCE, Pair, weights_of

PICTURE = saved(noise())


class Pictures(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response({"/missing": 404, "/here": 302, "/away": 302, "/loop": 302}.get(self.path, 200))
        targets = {"/here": "/picture", "/away": self.server.elsewhere, "/loop": "/loop"}
        self.send_header("Location", targets.get(self.path, ""))
        self.end_headers()
        try:
            self.wfile.write(bytes(33 << 20) if self.path == "/huge" else PICTURE)
        except ConnectionError:
            return

    def log_message(self, *_):
        return


@pytest.fixture(scope="module")
def hosts():
    """The first is allowed, and the second is not."""
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Pictures) for _ in range(2)]
    for server in servers:
        server.paths, server.elsewhere = [], f"http://127.0.0.1:{servers[1].server_port}/picture"
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def module_pair(module_rig, tiny, hosts):
    mmproj = tiny_models.write_projector(module_rig.folder / "mmproj.gguf", "qwen2vl")
    front = {"http": "127.0.0.1:0", "image_hosts": f"127.0.0.1:{hosts[0].server_port}"}
    pair = Pair.start(module_rig, tiny("qwen2vl"), mmproj=str(mmproj), coordinator=front)
    pair.mmproj = mmproj
    return pair


def post(pair, url):
    content = [{"type": "text", "text": "Look: "}, {"type": "image_url", "image_url": {"url": url}}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0}
    return httpx.post(f"http://{pair.coordinator.options['http']}/v1/chat/completions", json=body, timeout=60)


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PICTURE[24:29]
    return PICTURE[:12] + header + struct.pack(">I", zlib.crc32(header)) + PICTURE[33:]


def test_pixels_are_what_a_person_would_see():
    picture = noise(40, 30)
    for kind in ("PNG", "WEBP"):
        assert (read_pixels(saved(picture, kind, lossless=True)) == np.asarray(picture)).all()
    assert (read_pixels(saved(picture, "BMP")) == np.asarray(picture)).all()
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")]
    assert (read_pixels(saved(frames[0], "GIF", save_all=True, append_images=frames[1:])) == (255, 0, 0)).all()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    assert (read_pixels(saved(picture, exif=exif)) == np.rot90(np.asarray(picture), -1)).all()
    assert read_pixels(saved(picture, "JPEG", exif=exif)).shape == (40, 30, 3)
    for mode, colour, kind, expected in [
        ("RGBA", (0, 0, 0, 0), "PNG", 255),
        ("RGBA", (0, 0, 0, 128), "WEBP", 127),
        ("LA", (50, 255), "PNG", 50),
        ("L", 90, "JPEG", 90),
        ("I;16", 0x4000, "PNG", 64),
        ("1", 1, "PNG", 255),
        ("CMYK", (0, 0, 0, 255), "JPEG", 0),
    ]:
        pixels = read_pixels(saved(Image.new(mode, (8, 8), colour), kind))
        assert pixels.shape == (8, 8, 3)
        assert np.abs(pixels.astype(int) - expected).max() <= 1, mode
    assert (read_pixels(saved(Image.new("P", (8, 8), 0), transparency=0)) == 255).all()


@pytest.mark.parametrize("size", [(1, 1), (200, 1), (3, 600), (29, 57)])
def test_any_shape_is_served(pair, size):
    file = saved(noise(*size))
    answer = pair.client.generate(messages=asking(file), **CHECKED)
    prompt = pair.client.tokenize(messages=asking(file))
    assert image_drift(pair.model, pair.mmproj, prompt, [file], answer) < TOLERANCE


def test_every_way_to_send_an_image_gives_the_same_prompt(pair, hosts):
    expected = pair.client.generate(messages=asking("Look: ", PICTURE), max_tokens=4, temperature=0)
    allowed = f"http://127.0.0.1:{hosts[0].server_port}"
    wrapped = "data:image/jpeg;base64," + base64.encodebytes(PICTURE).decode()
    unpadded = "data:;base64," + base64.urlsafe_b64encode(PICTURE).decode().rstrip("=")
    for url in (data_url(PICTURE), wrapped, unpadded, f"{allowed}/picture", f"{allowed}/here"):
        body = post(pair, url).json()
        assert body["choices"][0]["message"]["content"] == expected.text
        assert body["kvrelay"]["cached_tokens"] == expected.trace.prompt_tokens


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (data_url(b"not an image"), "not a PNG, JPEG or WebP"),
        (data_url(b""), "not a PNG, JPEG or WebP"),
        (data_url(saved(noise(), "TIFF")), "not a PNG, JPEG or WebP"),
        (data_url(PICTURE[:1000]), "cannot be decoded"),
        (data_url(png_claiming(20000, 20000)), "above the limit"),
        (data_url(png_claiming(2010, 10)), "200 times"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/png,abc", "does not start like"),
        ("file:///picture.png", "data URL, or an http"),
        ("picture.png", "data URL, or an http"),
        ("http://[", "not valid"),
        ("{other}/picture", "--image-hosts"),
        ("{allowed}/away", "--image-hosts"),
        ("{allowed}/missing", "HTTP 404"),
        ("{allowed}/loop", "redirects"),
        ("{allowed}/huge", "above 33554432 bytes"),
    ],
    ids=range(16),
)
def test_a_bad_image_is_a_400_that_names_it(pair, hosts, url, message):
    allowed, other = (f"http://127.0.0.1:{host.server_port}" for host in hosts)
    response = post(pair, url.format(allowed=allowed, other=other))
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "messages[0].content[1]")
    assert message in error["message"]
    assert hosts[1].paths == []


def after_a_screenshot(*parts):
    call = {"id": "a", "type": "function", "function": {"name": "screenshot", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": asking(*parts)[0]["content"]}
    return [{"role": "user", "content": "Look"}, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def test_an_unusable_image_in_a_tools_result_becomes_a_line_of_text(pair):
    messages = after_a_screenshot(b"%PDF-1.7", PICTURE[:1000], PICTURE)
    messages[-1]["content"].append({"type": "image_url", "image_url": {"url": "file:///a.png"}})
    text = pair.client.apply_template(messages=messages)
    assert (text.count("[An image was left out: it "), text.count("<__media__>")) == (3, 1)
    answer = pair.client.generate(messages=messages, **CHECKED)
    prompt = pair.client.tokenize(messages=messages)
    assert image_drift(pair.model, pair.mmproj, prompt, [PICTURE], answer) < TOLERANCE


def test_images_that_cannot_fit_are_refused_before_any_is_decoded(pair):
    # Decoding one of these would be another error, since they have only a header of that size.
    with pytest.raises(ContextLengthError) as caught:
        pair.client.generate(messages=asking(*(png_claiming(7000 + index, 8000) for index in range(200))))
    assert caught.value.prompt_tokens > caught.value.context_tokens > 0
    with pytest.raises(ContextLengthError):
        pair.client.generate(messages=asking(png_claiming(70, 80), "a" * 200_000))
    with pytest.raises(InvalidRequestError, match="above 1,000,000,000"):
        pair.client.tokenize(messages=asking(*[png_claiming(8000, 8000)] * 16))


def test_only_an_image_makes_cells(pair):
    prompt = pair.client.tokenize(messages=asking(PICTURE))
    with pytest.raises(InvalidRequestError, match="out of range"):
        pair.client.generate(prompt)
    assert min(pair.client.tokenize(messages=asking("<__media__> <|image_pad|>"))) >= 0


def test_images_that_no_allowed_worker_can_read_are_refused_at_once(rig, tiny, tmp_path):
    mmproj = tiny_models.write_projector(tmp_path / "mmproj.gguf", "qwen2vl")
    client = Pair.start(rig, tiny("qwen2vl"), prefill={"mmproj": str(mmproj), "ctx": 256}).client
    prefill, decode = (worker.id for worker in client.status().workers)
    with pytest.raises(ContextLengthError, match="workers that read images hold at most 256"):
        client.generate(messages=asking(PICTURE, "a" * 300))
    with pytest.raises(InvalidRequestError, match=f"{decode} lacks the projector"):
        client.generate(messages=asking(PICTURE), decode_worker=decode)
    with pytest.raises(ContextLengthError, match=f"{prefill} holds 256"):
        client.generate("a" * 300, decode_worker=decode, prefill_worker=prefill)
    # A window that drops the image needs no projector.
    answer = client.generate(messages=asking(PICTURE, "a" * 400), window=300, keep=0, max_tokens=1)
    assert (answer.trace.decode_evaluated, answer.trace.images_encoded) == (300, 0)


def test_a_text_model_refuses_images_except_in_a_tools_result(rig, tiny):
    rig.worker(tiny(), "both")
    client = rig.coordinator().client
    with pytest.raises(InvalidRequestError, match="takes no images"):
        client.generate(messages=asking(PICTURE))
    assert "An image was left out" in client.apply_template(messages=after_a_screenshot(PICTURE))
    assert client.generate(messages=after_a_screenshot(PICTURE), max_tokens=1).tokens


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 6)), max_size=8))
def test_cuts(runs):
    tokens, positions, tiles = [], {0: 0}, []
    for cells, width in runs:
        start, taken = len(tokens), min(width, cells) or 1
        tokens += tile_tokens(b"x", cells, taken).tolist() if cells else [7]
        positions[len(tokens)] = positions[start] + taken
        tiles += [range(start, len(tokens))] * bool(cells)
    cuts = Cuts(tokens)
    assert cuts.tiles() == tiles
    for count in range(len(tokens) + 1):
        below, above = max(cut for cut in positions if cut <= count), min(cut for cut in positions if cut >= count)
        assert (cuts.floor(count), cuts.ceil(count), cuts.position(count)) == (below, above, positions[below])


def test_a_micro_batch_that_changes_no_image_leaves_the_projectors_name(tiny, tmp_path):
    path = tiny_models.write_projector(tmp_path / "mmproj.gguf", "gemma3")
    assert len({Projector(path, "", weights_of(tiny("gemma3")), 1, None, size).name for size in (256, 512)}) == 1
