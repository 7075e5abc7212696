"""Runs both programs on the same input."""

from .dumps import assert_match
from .programs import probe, reference

CHUNKS = (0, 1, 7, 64)


def assert_parity(folder, model, *flags, chunks=(0,), **bounds):
    """`probe` dumps and prints what `reference` does, at each chunk size."""
    expected = reference(model, *flags, "--floor", "none", "--dump", folder / "ref").stdout
    for chunk in chunks:
        ours = folder / f"chunk-{chunk}"
        printed = probe(model, *flags, "--chunk", chunk, "--dump", ours).stdout
        assert_match(folder / "ref", ours, **bounds)
        assert printed.replace(str(ours), "DIR") == expected.replace(str(folder / "ref"), "DIR")


def image_flags(paths):
    return [word for path in paths for word in ("--image", path)]
