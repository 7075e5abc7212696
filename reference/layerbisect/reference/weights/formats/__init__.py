"""Reads the files that engines load. A tensor is dequantised only when it is asked for."""

from pathlib import Path

from ...errors import InputError, blame
from ..entry import Files

ADVICE = "--weights wants a whole GGUF or safetensors file, an ONNX file, or the folder of a quantised checkpoint"
_SUFFIXES = {"safetensors": ".safetensors", "GGUF": ".gguf", "ONNX": ".onnx"}


def open_files(paths: list[Path]) -> Files:
    files = [file for path in paths for file in _files_at(path)]
    formats = sorted({_format(file) for file in files})
    if len(formats) > 1:
        raise InputError(f"--weights: give either {formats[0]} or {formats[1]} files, not both")
    # Each format's libraries take a while to import.
    if formats == ["GGUF"]:
        from .gguf_files import read
    elif formats == ["ONNX"]:
        from .onnx_files import read
    else:
        from .safetensors_files import read
    return read(files)


def refuse_twice(name: str, path: Path, seen: set[str]) -> None:
    if name in seen:
        raise InputError(f"{path}: holds {name}, and so does another file of --weights")
    seen.add(name)


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for suffix in _SUFFIXES.values():
        if files := sorted(path.glob(f"*{suffix}")):
            return files
    raise InputError(f"{path}: has no weights in it; {ADVICE}")


def _format(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"{path}: is not a file; {ADVICE}")
    with blame(str(path)), path.open("rb") as file:
        return "GGUF" if file.read(4) == b"GGUF" else "ONNX" if path.suffix == ".onnx" else "safetensors"
