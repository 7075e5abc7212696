"""probe decodes every kind of picture to the same bytes as Pillow."""

import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image
from support import MODELS, probe
from support.parity import assert_parity, image_flags

from fixtures.make.pictures import blobs

# Qwen leaves this size as it is, so no resize can blur a difference away.
EXACT = blobs(128, 160)
ODD = blobs(131, 157)  # not a whole number of JPEG blocks


def with_alpha(picture):
    picture = picture.copy()
    picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    return picture


def saved(picture, **options):
    return lambda path: picture.save(path, **options)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(EXACT, exif=exif)


def sixteen_bits(channels, top=65535):
    return np.random.default_rng(0).integers(0, top + 1, (128, 160, channels)).astype(">u2")


def png16(colour_type, channels, top=65535):
    """Pillow writes 16 bits only in grey."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 160, 128, 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in sixteen_bits(channels, top)))
    data = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    return lambda path: path.write_bytes(data)


def ppm(top, values):
    return lambda path: path.write_bytes(b"P6\n# a comment\n160 128\n%d\n" % top + values.tobytes())


KINDS = {
    "png": {
        "rgb.png": saved(EXACT),
        "grey.png": saved(EXACT.convert("L")),
        "bilevel.png": saved(EXACT.convert("1")),
        "palette.png": saved(EXACT.quantize(200)),
        "palette-4-bit-clear.png": saved(EXACT.quantize(16), transparency=3),
        "alpha.png": saved(with_alpha(EXACT)),
        "grey-alpha.png": saved(with_alpha(EXACT.convert("L"))),
    },
    "png-16-bit": {
        "rgb.png": png16(2, 3),
        "alpha.png": png16(6, 4),
        "grey.png": png16(0, 1, top=400),  # Pillow clips these where it shifts the others
        "grey-alpha.png": png16(4, 2),
    },
    "jpeg": {
        "444.jpg": saved(EXACT, subsampling="4:4:4"),
        "422.jpg": saved(EXACT, subsampling="4:2:2"),
        "420.jpg": saved(EXACT, subsampling="4:2:0", quality=40),
        "420-odd.jpg": saved(ODD, subsampling="4:2:0"),
        "progressive.jpg": saved(ODD, progressive=True),
        "restarts.jpg": saved(EXACT, restart_marker_rows=1),
        "grey.jpg": saved(EXACT.convert("L")),
        "untransformed.jpg": saved(EXACT, keep_rgb=True),
        "misnamed.png": saved(EXACT, format="JPEG"),
    },
    "jpeg-cmyk": {"cmyk.jpg": saved(Image.frombytes("CMYK", EXACT.size, with_alpha(EXACT).tobytes()))},
    "webp": {
        "lossless.webp": saved(EXACT, lossless=True),
        "lossy.webp": saved(EXACT),
        "lossy-odd.webp": saved(ODD),
        "alpha.webp": saved(with_alpha(EXACT)),
    },
    "ppm": {"rgb.ppm": saved(EXACT), "grey.pgm": saved(EXACT.convert("L")), "bilevel.pbm": saved(EXACT.convert("1"))},
    "ppm-other-ranges": {
        "100.ppm": ppm(100, np.asarray(EXACT) % 101),
        "1000.ppm": ppm(1000, sixteen_bits(3, top=1000)),
        "16-bit.ppm": ppm(65535, sixteen_bits(3)),
    },
    "bmp": {
        "rgb.bmp": saved(EXACT),
        "odd.bmp": saved(ODD),
        "grey.bmp": saved(EXACT.convert("L")),
        "bilevel.bmp": saved(EXACT.convert("1")),
        "palette.bmp": saved(EXACT.quantize(200)),
        "alpha.bmp": saved(with_alpha(EXACT)),
    },
    "tiff": {f"{how}.tiff": saved(EXACT, compression=how) for how in ("raw", "tiff_lzw", "tiff_deflate", "packbits")}
    | {
        "grey.tif": saved(EXACT.convert("L")),
        "bilevel.tif": saved(EXACT.convert("1")),
        "alpha.tif": saved(with_alpha(EXACT)),
        "grey-16-bit.tif": saved(Image.fromarray(sixteen_bits(1, top=400)[..., 0].astype(np.uint16))),
        "6.tif": turned(6),
    },
    "exif": {f"{orientation}.jpg": turned(orientation) for orientation in range(1, 9)}
    | {"6.png": turned(6), "8.webp": turned(8)},
}


@pytest.mark.parametrize("kind", KINDS)
def test_pixels_are_exact(tmp_path, kind):
    for name, write in KINDS[kind].items():
        write(tmp_path / name)
    assert_parity(
        tmp_path, MODELS / "qwen3_vl", *image_flags(tmp_path / name for name in KINDS[kind]), "--taps", "pixels"
    )


def moving_square(step):
    frame = Image.new("P", EXACT.size)
    frame.putpalette([90, 0, 0, 0, 200, 0, 0, 0, 250, 30, 30, 30])
    frame.paste(1 + step % 3, (20 * step, 10 * step, 20 * step + 50, 10 * step + 50))
    return frame


@pytest.mark.parametrize("options", [{}, *({"disposal": method, "transparency": 0} for method in (1, 2, 3))], ids=str)
def test_a_gif_is_played_as_pillow_plays_it(tmp_path, options):
    first, *rest = map(moving_square, range(5))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=rest, duration=[100, 0, 250, 40, 300], **options)
    assert_parity(tmp_path, MODELS / "qwen3_vl", "--video", tmp_path / "clip.gif", "--fps", 9, "--taps", "ids,pixels")


@pytest.mark.real
def test_a_video_file_through_ffmpeg(tmp_path):
    encode = ["ffmpeg", "-v", "error", "-f", "lavfi", "-i", "testsrc=duration=3:size=160x128:rate=10", "a: b.mp4"]
    subprocess.run([*encode[:-1], f"file:{encode[-1]}"], cwd=tmp_path, check=True)
    video = ["--video", tmp_path / encode[-1], "--fps", 3, "--max-frames", 5]
    assert_parity(tmp_path, MODELS / "qwen3_vl", *video, "--taps", "ids,positions,pixels")
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    assert "broken.mp4: ffmpeg cannot decode it" in probe("--video", tmp_path / "broken.mp4", expect=2).stderr
