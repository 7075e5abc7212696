"""Hub ids against a mock on loopback. `huggingface_hub`, in the same environment, says what is right."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from support import MODELS, Dump, compare, probe, reference, reference_process

ID, OLD, NEW = "mock/tiny", "a" * 40, "b" * 40
FILES = {file.name: file.read_bytes() for file in (MODELS / "llama").iterdir()}
CHANGED = json.loads(FILES["config.json"]) | {"hidden_act": "gelu"}
COMMITS = {OLD: FILES, NEW: FILES | {"config.json": json.dumps(CHANGED).encode()}}


class Hub(BaseHTTPRequestHandler):
    """It is its own proxy too: a request through one has the whole URL."""

    def do_GET(self):
        target = self.requestline.split()[1]
        self.server.seen.add((self.headers["Authorization"], target.startswith("http"), "//api" in target))
        parts = urlsplit(target).path.strip("/").split("/")
        revision = (parts[5:] or ["main"])[0] if parts[0] == "api" else parts[3]
        if (commit := self.server.refs.get(revision, revision)) not in COMMITS:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        files = {name: (body, hashlib.sha1(body).hexdigest()) for name, body in COMMITS[commit].items()}
        if parts[0] == "api" and parts[4:5] == ["tree"]:
            tree = [
                {"type": "file", "path": name, "size": len(body), "oid": tag} for name, (body, tag) in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode(), {})
        if parts[0] == "api":
            info = {"id": ID, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode(), {})
        body, tag = files[parts[4]]
        part = body[:1] if self.headers["Range"] == "bytes=0-0" else body
        headers = {"ETag": f'"{tag}"', "X-Repo-Commit": commit, "Content-Range": f"bytes 0-{len(part) - 1}/{len(body)}"}
        return self.answer(206 if self.headers["Range"] else 200, part, headers)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.seen, server.refs, server.url = set(), {"main": OLD, "v1": OLD}, f"http://127.0.0.1:{server.server_port}"
        kept = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "OMP_NUM_THREADS")
        server.env = {name: os.environ[name] for name in kept if name in os.environ}
        server.env |= {"HOME": str(tmp_path), "HF_ENDPOINT": server.url, "HF_HUB_DISABLE_TELEMETRY": "1"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


ENVIRONMENTS = [
    {"HF_HUB_CACHE": "$HOME/models", "HF_TOKEN": "", "HF_ENDPOINT": "{url}/"},
    {"HF_HOME": "~/hf", "HTTP_PROXY": "{url}", "NO_PROXY": "localhost, 127.0.0.1"},
    {"HUGGINGFACE_HUB_CACHE": "~/old", "HF_TOKEN_PATH": "~/hf/token", "http_proxy": "{url}", "NO_PROXY": "27.0.0.1"},
    {"XDG_CACHE_HOME": "~/xdg", "HUGGING_FACE_HUB_TOKEN": " given\n", "HTTPS_PROXY": "{url}"},
    {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "ALL_PROXY": "{url}", "no_proxy": "*"},
]


@pytest.mark.parametrize("variables", ENVIRONMENTS, ids=lambda variables: next(iter(variables)))
def test_the_environment_means_what_it_does_to_huggingface_hub(hub, tmp_path, variables):
    def observe(name, download):
        home = tmp_path / name
        for folder in ("hf", ".cache/huggingface"):
            (home / folder).mkdir(parents=True)
            (home / folder / "token").write_text(f"saved-in-{folder}\n")
        hub.seen.clear()
        own = {name: value.format(url=hub.url) for name, value in variables.items()}
        download(env=hub.env | {"HOME": str(home)} | own, cwd=home)
        return set(hub.seen), [file.relative_to(home) for file in home.rglob("config.json")]

    script = f"from huggingface_hub import snapshot_download; snapshot_download({ID!r})"
    expected = observe("python", lambda **how: subprocess.run([sys.executable, "-c", script], check=True, **how))
    assert (len(expected[0]), len(expected[1])) == (1, 1)
    assert observe("probe", lambda **how: probe(ID, **how)) == expected


def test_a_model_that_changes_on_the_hub(hub, tmp_path):
    ref, ours, options = tmp_path / "ref", tmp_path / "ours", {"env": hub.env}
    probe(ID, "--dump", ours, **options)
    hub.refs["main"] = NEW
    reference_process(ID, "--revision", "v1", "--dump", ref, **options)
    assert [Dump(dump).manifest["versions"]["model"] for dump in (ref, ours)] == [OLD, OLD]
    assert "revision" not in compare(ref, ours).stdout

    probe(ID, "--revision", NEW, "--dump", ours, **options)
    notices = str(compare(ref, ours, "--json", expect=1).json["notices"])
    assert f"of revision {NEW} of its model, and the reference of {OLD}" in notices

    # With the new commit cached as main, either backend still replays the old one.
    (tmp_path / ".cache/huggingface/hub/models--mock--tiny/refs/main").write_text(NEW)
    (guess := tmp_path / "guess.py").write_text(
        "def apply(model):\n    assert model.config.hidden_act == 'silu'\n    import torch\n"
        "    for layer in model.model.layers:\n        layer.mlp.act_fn = torch.nn.GELU()\n"
    )
    for flags in [], ["--hypothesis", guess]:
        report = probe("--explain", ref, ours, "--json", *flags, expect=1, **options).json
        assert report["cause"]["explained"] > 0.99
    assert (
        "The replays are of revision" in probe("--explain", ref, ours, "--revision", NEW, expect=None, **options).stdout
    )


def test_a_wrong_revision(hub):
    assert "--revision v2" in probe(ID, "--revision", "v2", expect=2, env=hub.env).stderr
    assert "wants a branch" in probe(ID, "--revision", "../main", expect=2, env=hub.env).stderr
    for program in probe, reference:
        assert "is for a Hugging Face id" in program(MODELS / "llama", "--revision", "v1", expect=2).stderr
