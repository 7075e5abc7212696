"""What --html writes, read as text. test_browser.py draws it."""

import base64
import json
import shutil
import stat
from html.parser import HTMLParser

import numpy as np
from ports import MARKUP, large_pair, with_markup
from support import Dump, compare, probe, row_errors


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text, self.scripts = [], "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        elif self.cdata_elem is None and self.lasttag != "title":
            self.text += data + "\n"

    @property
    def data(self):
        return json.loads(self.scripts[0])


def test_the_verdict_and_the_cause_come_first_on_a_private_page_that_loads_nothing(tmp_path, faulty_pair):
    path = tmp_path / "report.html"
    assert probe("--explain", *faulty_pair, "--html", path, "--json", expect=1).json["cause"]["id"] == "qk-norm-missing"
    page = Page(path)
    order = ["Diverged", "qk-norm-missing", "Error by tap", "Along the prompt", "Error over the picture"]
    assert sorted(order, key=page.text.index) == order
    assert not [tag for tag, attributes in page.elements if {"src", "href"} & set(attributes)]
    assert [picture[:11] for picture in page.data["pictures"]] == ["data:image/"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_figures_hold_the_dumps_values(tmp_path, faulty_pair):
    compare(*faulty_pair, "--html", tmp_path / "report.html", expect=1)
    data, (ref, ours) = Page(tmp_path / "report.html").data, map(Dump, faulty_pair)
    rows, (low, high) = len(ref["ids"]), data["scale"]
    (lane,) = (lane for lane in data["lanes"] if lane["tap"] == "layer.5.out")
    levels = np.frombuffer(base64.b64decode(lane["cells"]), np.uint8)[1:rows]
    errors = row_errors(ref["layer.5.out"], ours["layer.5.out"])[1:]
    np.testing.assert_allclose(10 ** (low + (high - low) * (levels - 1.0) / 253), errors, rtol=0.05)
    assert [len(choice) > 2 for choice in data["argmax"]["choices"]] == (ref["argmax"] != ours["argmax"]).tolist()
    for planes, dump in zip(data["positions"], (ref, ours), strict=True):
        assert [plane[:rows] for plane in planes] == dump["positions"].tolist()


def test_markup_in_tokens_prompts_and_names_adds_no_element(tmp_path, faulty_pair):
    ref, ours = faulty_pair
    marked = with_markup(ref, tmp_path / MARKUP.replace("/", "").replace("\0", ""))
    compare(with_markup(ref, tmp_path / "plain", "plain"), ours, "--html", tmp_path / "plain.html", expect=1)
    compare(marked, ours, "--html", tmp_path / "marked.html", expect=1)
    plain, page = Page(tmp_path / "plain.html"), Page(tmp_path / "marked.html")
    # A backtick in a path decides whether the command that holds it is set as code.
    assert [one for one in page.elements if one[0] != "code"] == [one for one in plain.elements if one[0] != "code"]
    assert MARKUP.split("\x1b")[0] in page.text
    assert not set(page.text) & set("\x1b\u202e\0")
    assert page.data["tokens"][str(page.data["ids"][0])] == MARKUP[:40]


def test_a_damaged_or_linked_picture_is_left_out(tmp_path, faulty_pair):
    ref = shutil.copytree(faulty_pair[0], tmp_path / "ref")
    (picture,) = ref.glob("picture.*")
    for spoil in (lambda: picture.write_bytes(b"\x89PNG"), lambda: picture.symlink_to(faulty_pair[0] / picture.name)):
        picture.unlink()
        spoil()
        compare(ref, faulty_pair[1], "--html", tmp_path / "report.html", expect=1)
        assert Page(tmp_path / "report.html").data["pictures"] == [None]


def test_64_layers_by_8192_rows_take_less_than_5_mb(tmp_path):
    compare(*large_pair(tmp_path), "--html", tmp_path / "report.html", expect=1)
    assert (tmp_path / "report.html").stat().st_size < 5_000_000
    data = Page(tmp_path / "report.html").data
    assert (len(data["lanes"]), data["rows"], sum(map(bool, data["pictures"]))) == (3 * 64, 8192, 4)
