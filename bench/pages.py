"""Puts a benchmark's tables into a page of the docs."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A Markdown table that reads well in a terminal too. The first row is its heading."""
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |"


def write_between_marks(page: Path, benchmark: str, lines: Iterable[str]) -> None:
    start, end = f"<!-- Written by `./dev bench {benchmark}`. -->", "<!-- End of the benchmark's text. -->"
    before, rest = page.read_text().split(start)
    text = "\n".join(lines).strip()
    page.write_text(f"{before}{start}\n\n{text}\n\n{rest[rest.index(end) :]}")
