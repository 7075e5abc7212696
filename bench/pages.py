"""Puts a benchmark's tables into a page of the docs."""

from collections.abc import Iterable
from pathlib import Path


def write_between_marks(page: Path, benchmark: str, lines: Iterable[str]) -> None:
    start, end = f"<!-- Written by `./dev bench {benchmark}`. -->", "<!-- End of the benchmark's text. -->"
    before, rest = page.read_text().split(start)
    text = "\n".join(lines).strip()
    page.write_text(f"{before}{start}\n\n{text}\n\n{rest[rest.index(end) :]}")
