"""The top-level modules of each Rust crate import one another in one direction only."""

import re
import tomllib
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest
from support import ROOT

CRATES = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["members"]


def first_names(paths):
    """`a` and `c` of `{a::{x, y}, c}`."""
    return re.findall(r"(?:^|,)\s*(\w+)", re.sub(r"::\{[^{}]*\}", "", paths).strip("{}"))


def imports(crate):
    """For each top-level module, the others that its code names, directly or through the crate's exports."""
    source = ROOT / crate / "src"
    exports = re.findall(r"use (\w+)::([^;]+);", (source / "lib.rs").read_text())
    home = {name: module for module, names in exports for name in re.findall(r"\w+", names)}
    graph = defaultdict(set)
    for file in (file for file in source.rglob("*.rs") if file.name != "tests.rs"):
        module = file.relative_to(source).parts[0].removesuffix(".rs")
        code = re.sub(r"//.*", "", file.read_text().split("#[cfg(test)]\nmod tests")[0])
        for paths in re.findall(r"\bcrate::(\{[^;]*\}|\w+)", code):
            graph[module] |= {home.get(name, name) for name in first_names(paths)} - {module}
    return graph


@pytest.mark.parametrize("crate", CRATES)
def test_no_import_circle(crate):
    graph = imports(crate)
    assert any(graph.values())
    TopologicalSorter(graph).prepare()  # its error lists the circle


@pytest.mark.parametrize("module", ["layers", "models"])
def test_the_model_knows_no_fault(module):
    graph = imports("probe")
    assert graph[module]
    assert "faults" not in graph[module]
