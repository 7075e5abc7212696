"""Folders of cases, and the JUnit and Markdown files."""

import html
import json
import re
import shutil
from xml.etree import ElementTree

import cmarkgfm
import numpy as np
import pytest
from cmarkgfm.cmark import Options
from ports import GOLDEN, MARKUP, clearest_rows, port, with_markup
from support import MODELS, PHOTO, Dump, compare, probe, reference, write_json

GATE = ("--min-agreement", 0.99)


@pytest.fixture
def goldens(tmp_path, ours):
    """Three cases, which `ours` gets right."""
    for name in "abc":
        shutil.copytree(GOLDEN, tmp_path / "goldens" / name)
        port(ours / name)
    return tmp_path / "goldens"


def results(*arguments, expect):
    report = compare(*arguments, "--json", expect=expect).json
    assert report["passed"] == (expect == 0)
    return {case["name"]: case["result"] for case in report["cases"]}


def test_one_list_of_cases_through_all_three_programs(tmp_path, ours):
    cases = {"photo": ["--image", str(PHOTO), "--prompt", "Hi"], "text": ["--none"]}
    suite = write_json(tmp_path / "cases.json", {"cases": [{"name": name, "args": cases[name]} for name in cases]})
    flags, goldens = ("--suite", suite, "--taps", "ids,positions,argmax", "--dump"), tmp_path / "goldens"
    gate = ("--baseline", goldens / "baseline.json")
    reference(*flags, goldens)
    probe(*flags, ours)
    compare(goldens, ours, *gate, "--update-baseline")
    assert results(goldens, ours, *gate, expect=0) == {"photo": "passed", "text": "passed"}
    probe(*flags, ours, "--fault", "pixel-bgr")
    assert results(goldens, ours, *gate, expect=1) == {"photo": "failed", "text": "passed"}


@pytest.mark.parametrize("flags", [(), GATE])
def test_each_case_gets_a_line_and_a_missing_one_fails(goldens, ours, flags):
    port(ours / "extra")
    assert results(goldens, ours, *flags, expect=0)["extra"] == "unchecked"
    shutil.rmtree(ours / "c")
    compare(goldens, ours, *flags, expect=1)
    port(ours / "b", clearest_rows(9))
    lines = compare(goldens, ours, *flags, expect=1).stdout.splitlines()
    assert [line.split()[:2] for line in lines[:3]] == [["passed", "a"], ["failed", "b"], ["missing", "c"]]
    assert lines[-1] == "4 cases: 1 passed, 1 failed, 1 missing, 1 unchecked."


def test_an_unreadable_case_does_not_stop_the_others(goldens, ours):
    (ours / "a" / "argmax.i32").write_bytes(b"odd")
    port(ours / "b", argmax=None)
    assert results(goldens, ours, expect=2) == {"a": "error", "b": "inconclusive", "c": "passed"}
    port(ours / "a")
    compare(goldens, ours, expect=3)
    compare(goldens, ours, *GATE, expect=1)


def test_a_case_may_be_one_archive(goldens, ours):
    shutil.rmtree(ours / "a")
    np.savez(ours / "a.npz", argmax=Dump(GOLDEN)["argmax"])
    assert results(goldens, ours, *GATE, expect=0)["a"] == "passed"


def test_a_case_with_two_dumps_is_an_error(goldens, ours):
    (ours / "a.log").write_text("loading\n")
    assert results(goldens, ours, expect=0)["a"] == "passed"
    (ours / "a.log").write_text("rows-argmax:" + " 0" * len(Dump(GOLDEN)["ids"]))
    assert f"{ours / 'a'} and {ours / 'a.log'} are both" in compare(goldens, ours, expect=2).stdout
    shutil.rmtree(ours / "a")
    (ours / "a").mkdir()
    assert results(goldens, ours, expect=1)["a"] == "failed"


@pytest.mark.parametrize("flag", ["--junit", "--markdown", "--html"])
def test_a_report_never_overwrites_an_input(tmp_path, goldens, ours, flag):
    baseline, rules = tmp_path / "suite.json", tmp_path / "names.map"
    rules.write_text("tokens.bin=ids:i32\n")
    healthy = shutil.copytree(ours, tmp_path / "healthy")
    flags = [goldens, ours, "--baseline", baseline, "--map", rules, "--floor-from", healthy]
    assert "would overwrite" in compare(*flags, "--update-baseline", flag, "suite.json", cwd=tmp_path, expect=2).stderr
    compare(*flags, "--update-baseline")
    (link := tmp_path / "link").symlink_to(baseline)
    for file in baseline, link, rules, goldens / "a/manifest.json", ours / "b/ids.i32", healthy / "c/argmax.i32":
        before = file.read_bytes()
        assert f"{flag} {file}: would overwrite" in compare(*flags, flag, file, expect=2).stderr
        assert file.read_bytes() == before
    for _ in range(2):
        compare(*flags, flag, ours / "a" / "report")
    other = "--junit" if flag == "--html" else "--html"
    assert "its own" in compare(*flags, flag, tmp_path / "one", other, tmp_path / "one", expect=2).stderr


def test_the_page_of_explain_never_overwrites_an_input(tmp_path):
    model, dump = shutil.copytree(MODELS / "llama", tmp_path / "model"), tmp_path / "dump"
    probe(model, "--dump", dump)
    for file in dump / "ids.i32", model / "config.json":
        before = file.read_bytes()
        assert "would overwrite" in probe("--explain", dump, dump, "--html", file, expect=2).stderr
        assert file.read_bytes() == before


def test_a_suite_is_not_compared_with_one_dump(goldens, ours):
    assert "is a suite" in compare(goldens, GOLDEN, expect=2).stderr
    assert "is a suite" in compare(goldens, ours / "a", expect=2).stderr
    assert "nowhere" in compare(goldens, ours / "nowhere", expect=2).stderr
    assert str(ours) in compare(GOLDEN, ours, expect=2).stderr


def test_one_baseline_holds_the_whole_suite(tmp_path, goldens, ours):
    gate, rows = ("--baseline", tmp_path / "suite.json"), clearest_rows(1)
    port(ours / "a", rows)
    compare(goldens, ours, *gate, "--update-baseline")
    port(ours / "b", rows)
    assert results(goldens, ours, *gate, expect=1) == {"a": "passed", "b": "failed", "c": "passed"}
    assert "Lost in b:" in compare(goldens, ours, *gate, expect=1).stdout

    compare(goldens / "b", ours / "b", *gate, "--update-baseline")
    assert set(results(goldens, ours, *gate, expect=0).values()) == {"passed"}

    for side in (goldens, ours):
        shutil.rmtree(side / "c")
    assert results(goldens, ours, *gate, expect=1)["c"] == "missing"
    compare(goldens, ours, *gate, "--update-baseline")
    assert list(json.loads(gate[1].read_text())["cases"]) == ["a", "b"]


def test_baselines_of_suites_and_of_one_dump_are_not_mixed(tmp_path, goldens, ours, baseline):
    assert "one dump" in compare(goldens, ours, "--baseline", baseline, "--update-baseline", expect=2).stderr
    compare(goldens, ours, "--baseline", tmp_path / "suite.json", "--update-baseline")
    assert "for a suite" in compare(GOLDEN, GOLDEN, "--baseline", tmp_path / "suite.json", expect=2).stderr


def test_junit_has_a_test_for_each_case(tmp_path, goldens, ours):
    shutil.copytree(GOLDEN, goldens / "d")
    port(ours / "b", clearest_rows(9))
    (ours / "c" / "argmax.i32").write_bytes(b"odd")
    port(ours / "e")
    compare(goldens, ours, *GATE, "--junit", tmp_path / "out" / "junit.xml", expect=2)
    (suite,) = ElementTree.parse(tmp_path / "out" / "junit.xml").getroot()
    kinds = {case.get("name"): case[0].tag for case in suite}
    assert kinds == {"a": "system-out", "b": "failure", "c": "error", "d": "failure", "e": "skipped"}
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["5", "2", "1", "1"]
    assert 0 < float(suite.get("time")) == pytest.approx(sum(float(case.get("time")) for case in suite), abs=0.01)
    assert "below --min-agreement 0.99" in suite[1][0].get("message")


def test_an_error_replaces_the_files_of_an_earlier_run(tmp_path):
    files = ("--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "summary.md")
    compare(GOLDEN, GOLDEN, *files)
    compare(GOLDEN, GOLDEN, *files, "--baseline", tmp_path / "none.json", expect=2)
    assert "no baseline yet" in ElementTree.parse(files[1]).find(".//error").get("message")
    assert "no baseline yet" in files[3].read_text()


@pytest.mark.parametrize("flag", ["--junit", "--markdown", "--html"])
def test_a_file_that_cannot_be_written_is_an_error(tmp_path, flag):
    assert f"{flag} {tmp_path}" in compare(GOLDEN, GOLDEN, flag, tmp_path, expect=2).stderr


@pytest.mark.parametrize("is_suite", [False, True])
def test_tokens_and_names_stay_text(tmp_path, ours, is_suite):
    name = MARKUP.replace("/", "").replace("\0", "\n")
    golden, folder = with_markup(GOLDEN, tmp_path / "goldens" / name), ours / name
    port(tmp_path / "goldens" / "plain")
    port(ours / "plain")
    pair = (golden.parent, ours) if is_suite else (golden, folder)
    gate = ("--baseline", tmp_path / "baseline.json")
    port(folder)
    compare(*pair, *gate, "--update-baseline")
    (port(folder, clearest_rows(2)) / f"{name}.txt2").touch()
    junit, markdown = tmp_path / "junit.xml", tmp_path / "summary.md"
    terminal = compare(*pair, *gate, "--junit", junit, "--markdown", markdown, expect=1).stdout

    # GitHub's own parser, letting raw HTML through.
    rendered = cmarkgfm.markdown_to_html_with_extensions(
        markdown.read_text(), Options.CMARK_OPT_UNSAFE, ["table", "autolink", "strikethrough"]
    )
    ours_alone = {"h2", "h3", "p", "br", "strong", "code", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<([^/][^ >]*)", rendered)) <= ours_alone
    for text in (terminal, ElementTree.parse(junit).find(".//failure").text, html.unescape(rendered)):
        assert MARKUP.split("\x1b")[0] in text
        assert not set(text) & set("\x1b\u202e\0")


def test_a_page_that_cannot_be_written_is_an_error_in_junit(tmp_path):
    compare(GOLDEN, GOLDEN, "--html", tmp_path, "--junit", tmp_path / "junit.xml", expect=2)
    assert 'errors="1"' in (tmp_path / "junit.xml").read_text()
