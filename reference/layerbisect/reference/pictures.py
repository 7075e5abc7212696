"""Opens pictures as transformers does, keeping their bytes for the dump."""

import io
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from .errors import InputError, blame
from .files import read_bytes
from .options import MAX_PIXELS

MAX_FILE_BYTES = 1 << 30
# Pillow knows many more, and hands some of those to other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "PPM", "GIF", "BMP", "TIFF")


@dataclass(frozen=True)
class Picture:
    image: Image.Image  # upright, in RGB
    extension: str = "png"
    original: bytes | None = None

    def file_bytes(self) -> bytes:
        """The user's file, so that its EXIF survives; a PNG where there was no file."""
        if self.original is not None:
            return self.original
        file = io.BytesIO()
        self.image.save(file, "PNG", compress_level=1)
        return file.getvalue()


def open_picture(path: Path) -> Picture:
    return decode_picture(read_bytes(path, MAX_FILE_BYTES), str(path), path.suffix[1:])


def decode_picture(data: bytes, name: str, extension: str) -> Picture:
    with blame(f"{name}: can't be decoded"):
        image = ImageOps.exif_transpose(open_image(data, name))
        image = opaque(image)
    return Picture(image, extension if re.fullmatch("[A-Za-z0-9]+", extension) else "img", data)


def opaque(image: Image.Image) -> Image.Image:
    """RGB with any transparency dropped, which is what transformers makes of a picture that it is given by path."""
    with warnings.catch_warnings(action="ignore"):  # about doing so to a palette
        image = image.convert("RGB")
    image.info.pop("transparency", None)  # or a processor would paint that colour white
    return image


def open_image(data: bytes, name: str) -> Image.Image:
    """Reads the header only."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns from half its limit on
            return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise InputError(f"{name}: has more than the limit of {MAX_PIXELS:,} pixels; scale it down") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name}: is not a picture in one of the formats {', '.join(FORMATS)}") from error


def solid_picture(colour: tuple[int, int, int], size: tuple[int, int] | None) -> Picture:
    height, width = size or (448, 448)
    return Picture(Image.new("RGB", (width, height), colour))
