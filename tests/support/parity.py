"""Runs both programs on the same input."""

from .dumps import assert_match
from .files import write_json
from .programs import probe, reference

CHUNKS = (0, 1, 7, 64)


def assert_parity(folder, model, *flags, chunks=(0,), **bounds):
    """`probe` dumps and prints what `reference` does, at each chunk size."""
    expected = reference(model, *flags, "--floor", "none", "--dump", folder / "ref").stdout
    # As one suite, since on a tiny model the start of a process takes longer than the run.
    cases = [{"name": f"chunk-{chunk}", "args": ["--chunk", str(chunk)]} for chunk in chunks]
    printed = probe(model, *flags, "--suite", write_json(folder / "chunks.json", {"cases": cases}), "--dump", folder)
    dumps = [folder / case["name"] for case in cases]
    for ours in dumps:
        assert_match(folder / "ref", ours, **bounds)
    assert printed.stdout == "".join(expected.replace(str(folder / "ref"), str(ours)) for ours in dumps)


def image_flags(paths):
    return [word for path in paths for word in ("--image", path)]
