"""probe decodes every kind of picture to the same bytes as Pillow."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support import MODELS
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
        "16-bit.ppm": ppm(65535, sixteen_bits(3)),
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
