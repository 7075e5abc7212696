"""The gate that .ci/run uses, and the size of a golden."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import yaml
from ports import GOLDENS
from support import FAMILIES, MODELS, PHOTO, PROGRAMS, ROOT, Dump, compare, reference

TEXT = (ROOT / "fixtures" / "make" / "corpus.txt").read_text() + (ROOT / "LICENSE").read_text()


def test_every_fixture_has_a_golden_of_several_chunks():
    assert sorted(folder.name for folder in GOLDENS.iterdir() if folder.is_dir()) == FAMILIES
    assert min(len(Dump(GOLDENS / family)["ids"]) for family in FAMILIES) > 2 * 64


def test_our_gate_fails_on_every_fixture_under_a_fault(tmp_path):
    command = [sys.executable, "-m", "fixtures.gate", "--out", tmp_path, "--fault", "chunk-kv-dropped"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    failures = {case.get("name"): case[0] for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")}
    assert list(failures) == FAMILIES
    for family, failure in failures.items():
        assert "lost since the baseline" in failure.get("message", ""), family


def assert_small_golden(folder, model, *flags):
    reference(model, *flags, "--taps", "ids,positions,argmax", "--dump", folder)
    dump = Dump(folder)
    assert len(dump["ids"]) >= 500
    assert sum(file.stat().st_size for file in folder.iterdir()) < 100_000
    assert dump["topk.logits"].shape == (len(dump["ids"]), 8)
    assert list(dump.manifest["floors"]["bf16"]) == ["topk.logits", "argmax"]
    assert compare(folder, folder, "--precision", "bf16", "--json").json["argmax"]["floor"] > 0.5


def test_a_golden_of_500_rows_is_under_100_kb(tmp_path):
    assert_small_golden(tmp_path, MODELS / "minicpmv4_7", "--image", PHOTO, "--prompt", TEXT[:1450])


@pytest.mark.real
def test_a_real_golden_of_500_rows_is_under_100_kb(tmp_path, smollm):
    assert_small_golden(tmp_path, smollm, "--prompt", TEXT)


def test_the_gate_step_of_the_documented_workflow(tmp_path):
    workflow = yaml.safe_load((ROOT / "docs" / "ci.md").read_text().split("```yaml")[1].split("```")[0])
    assert not re.search(r"\b(vars|secrets)\.", str(workflow))  # both are empty on a pull request from a fork
    assert set(re.findall(r"LAYERBISECT_\w+", str(workflow["jobs"]))) == set(workflow["env"])
    (step,) = (step for step in workflow["jobs"]["gate"]["steps"] if step.get("name") == "Gate")
    (tmp_path / ".cargo").mkdir()
    for link, folder in {".cargo/bin": PROGRAMS, "goldens": GOLDENS, "ours": GOLDENS}.items():
        (tmp_path / link).symlink_to(folder)
    variables = {"HOME": tmp_path, "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    subprocess.run(["/bin/sh", "-c", step["run"]], cwd=tmp_path, env=variables, check=True)
    assert f"{len(FAMILIES)} passed" in (tmp_path / "summary").read_text()
    assert sorted(file.name for file in (tmp_path / "reports").iterdir()) == ["junit.xml", "report.html"]
