"""One table: for every family, probe matches reference on every tap."""

import base64
import json
import random

import pytest
from PIL import Image
from support import MODELS, PHOTO, PORTRAIT, VIDEO_FAMILIES, Dump, assert_match, compare, probe, reference, write_frames
from support.parity import CHUNKS, assert_parity, image_flags

from fixtures.make.checkpoint import build, tiny_sizes
from fixtures.make.pictures import blobs
from fixtures.make.sizes import published_preprocessing, random_sizes

TEXT = ["llama", "qwen2", "qwen3", "qwen3_5_text"]
RESAMPLERS = ["minicpmv2_5", "minicpmv2_6", "minicpmv4_0", "minicpmv4_5", "minicpmo4_5"]
VISION = ["idefics3", "minicpmv4_7", "minicpmv4_6", "qwen3_5", "qwen3_vl", *RESAMPLERS]
EVERYTHING = ["--taps", "all", "--rows-argmax", "--decode", 8]

# The flags, the families that they apply to, and the chunk sizes to run them at.
INPUTS = {
    "text": (["--none"], TEXT + VISION, CHUNKS),
    "picture": ([], VISION, CHUNKS),
    "two-pictures": (["--image", PORTRAIT, "--image", PHOTO, "--prompt", "\nCafe\u0301 ☕\n\n  12"], VISION, CHUNKS),
    "raw-overview": (["--raw", "--no-slices", "--image", PHOTO, "--solid", "9,200,77", "--size", "50x70"], VISION, [7]),
    "raw-text": (["--raw", "--prompt", "A"], TEXT, [0]),
    "4x": (["--downsample", "4x", "--image", PHOTO], ["minicpmv4_7", "minicpmv4_6"], [64]),
    "video": (["--video", "frames", "--fps", 4, "--max-frames", 3], VIDEO_FAMILIES, [0, 7]),
    "picture-and-gif": (["--image", PORTRAIT, "--video", "clip.gif", "--fps", 2.5], VIDEO_FAMILIES, [64]),
    "one-raw-frame": (["--raw", "--video", "frames", "--max-frames", 1], ["qwen3_5", "minicpmv4_5"], [0]),
    "messages": (["--messages", "chat.json"], VISION, [64]),
    "text-messages": (["--messages", "text-chat.json"], TEXT, [0]),
}
# One family of each way to cut a picture up.
CUTTERS = ["idefics3", "minicpmv4_7", "qwen3_vl", "minicpmv2_6"]
TEST_VECTORS = [(100, 100), (448, 448), (449, 449), (480, 640), (1080, 1920), (3024, 4032), (100, 3000)]


def chat_request(first_picture, second_picture):
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "<é>", "n": 1.5}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "What time is it"}, first_picture]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "noon"},
        {"role": "assistant", "content": "Noon."},
        {"role": "user", "content": [second_picture, {"type": "text", "text": "And there?"}]},
    ]
    tools = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object", "required": []}}}]
    return json.dumps({"model": "any", "messages": messages, "tools": tools})


@pytest.fixture(scope="module")
def input_files(tmp_path_factory):
    """The folder in which the table's flags name files."""
    folder = tmp_path_factory.mktemp("inputs")
    write_frames(folder / "frames", 7, 230, 300)
    first, *rest = (blobs(60, 90, seed=seed) for seed in range(4))
    first.save(folder / "clip.gif", save_all=True, append_images=rest, duration=[700, 100, 300, 600])
    urls = ["frames/frame8.png", "data:image/png;base64," + base64.b64encode(PORTRAIT.read_bytes()).decode()]
    (folder / "chat.json").write_text(chat_request(*({"type": "image_url", "image_url": {"url": url}} for url in urls)))
    (folder / "text-chat.json").write_text(chat_request(*[{"type": "text", "text": "here"}] * 2))
    return folder


@pytest.mark.parametrize(("family", "name"), [(family, name) for name in INPUTS for family in INPUTS[name][1]])
def test_every_tap_matches(tmp_path, monkeypatch, input_files, family, name):
    monkeypatch.chdir(input_files)
    flags, _, chunks = INPUTS[name]
    assert_parity(tmp_path, MODELS / family, *flags, *EVERYTHING, chunks=chunks)
    expected, ours = Dump(tmp_path / "ref").manifest, Dump(tmp_path / f"chunk-{chunks[0]}").manifest
    for key in ("model", "architecture", "request", "image_spans", "tokens"):
        assert ours[key] == expected[key], key


@pytest.mark.parametrize(
    ("family", "seed"),
    [(family, seed) for family in TEXT + VISION for seed in ([1] if family in RESAMPLERS else [1, 2])],
)
def test_random_configs(tmp_path, family, seed):
    seed += 10 * (TEXT + VISION).index(family)
    model = build(
        family, tmp_path / "model", random_sizes(tiny_sizes(family), seed), seed, shard_bytes=300_000 << seed % 2 * 10
    )
    assert_parity(tmp_path, model, *EVERYTHING, chunks=[random.Random(seed).choice([0, 5, 33, 100])])


@pytest.mark.parametrize("family", ["minicpmv4_7", "qwen3_vl", "minicpmv2_6"])
def test_inputs_from(tmp_path, family):
    reference(MODELS / family, "--taps", "inputs", "--decode", 3, "--floor", "none", "--dump", tmp_path / "port")
    assert_parity(tmp_path, MODELS / family, "--inputs-from", tmp_path / "port", *EVERYTHING, chunks=[7])


@pytest.fixture(scope="module")
def test_vectors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    for height, width in TEST_VECTORS:
        blobs(height, width).save(folder / f"{height}x{width}.ppm")
    return [folder / f"{height}x{width}.ppm" for height, width in TEST_VECTORS]


@pytest.mark.parametrize("family", [*VISION[:5], "minicpmv2_5", "minicpmv4_5"])
def test_the_test_vectors_sizes(tmp_path, test_vectors, family):
    assert_parity(tmp_path, MODELS / family, *image_flags(test_vectors), "--taps", "all", chunks=[64])


@pytest.mark.parametrize(
    ("family", "rows"),
    [
        ("minicpmv4_7", [64, 64, 64 + 2 * 66, 63 + 2 * 70, 66 + 8 * 64, 63 + 9 * 63, 43 + 3 * 75]),
        ("qwen3_vl", [64, 196, 196, 300, 2040, 11844, 282]),
        ("idefics3", [64 * tiles for tiles in (17, 17, 17, 13, 13, 13, 5)]),
    ],
)
def test_the_test_vectors_at_the_published_scale(tmp_path, test_vectors, family, rows):
    model = build(family, tmp_path / "model", published_preprocessing(tiny_sizes(family)))
    assert_parity(tmp_path, model, *image_flags(test_vectors), "--taps", "ids,positions")
    spans = Dump(tmp_path / "chunk-0").manifest["image_spans"]
    counts = [sum(span["rows"] * span["columns"] for span in spans if span["picture"] == index) for index in range(7)]
    assert counts == rows


@pytest.fixture(scope="module")
def many_sizes(tmp_path_factory):
    """Mostly random, with some on the edges where rounding and the choice of grid turn."""
    folder, rng = tmp_path_factory.mktemp("sizes"), random.Random(0)
    sizes = [(224, 224), (225, 224), (448, 448), (336, 672), (48, 80), (1, 1), (5, 900), (900, 5)]
    sizes += [(16 * rng.randint(1, 40), 14 * rng.randint(1, 40)) for _ in range(60)]
    sizes += [(round(2 ** rng.uniform(4, 10)), round(2 ** rng.uniform(4, 10))) for _ in range(232)]
    for height, width in sizes:
        Image.new("L", (width, height)).save(folder / f"{height}x{width}.png", compress_level=1)
    return [folder / f"{height}x{width}.png" for height, width in sizes]


@pytest.mark.parametrize(
    ("family", "flags"), [*((name, []) for name in CUTTERS), ("minicpmv4_7", ["--downsample", "4x"])]
)
def test_slicing_and_positions_over_many_sizes(tmp_path, many_sizes, family, flags):
    for first in range(0, 100 if flags else len(many_sizes), 100):
        assert_parity(
            tmp_path, MODELS / family, *image_flags(many_sizes[first : first + 100]), *flags, "--taps", "ids,positions"
        )


def test_the_built_in_model_as_typed(tmp_path):
    reference("--dump", tmp_path / "ref")
    assert "built-in" in probe("--dump", "ours/", "--chunk", 64, cwd=tmp_path).stderr
    assert_match(tmp_path / "ref", tmp_path / "ours")
    assert compare("ref/", "ours/", "--json", cwd=tmp_path).json["verdict"] == "match"
