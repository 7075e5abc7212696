"""Servers that give no usable answer. None may pass, and the key is never shown."""

import os
import re
import socket
import time
from pathlib import Path

import pytest
from support import MODELS, check, warm_check
from toy_server import Engine, Server

LLAMA = MODELS / "llama"
KEY = "sk-0123456789abcdef"


@pytest.fixture(scope="module")
def engine():
    return Engine(LLAMA)


def drop(handler, _):
    handler.connection.shutdown(socket.SHUT_RDWR)
    return True


def stall(*_):
    time.sleep(1.5)
    return True


def later(interfere):
    """Only once the first requests have passed."""
    return lambda handler, body: len(body.get("prompt", [])) > 20 and interfere(handler, body)


def replying(*answer, **headers):
    return lambda handler, _: handler.reply(*answer, **headers)


@pytest.mark.parametrize(
    ("interfere", "message"),
    [
        (replying(200, {"choices": [{"text": "Hi", "logprobs": None}]}), "gives no log-probabilities"),
        (later(replying(500, {"error": {"message": "CUDA \x1b[2Jerror"}})), "33 tokens: .* HTTP 500: CUDA .\\[2Jerror"),
        (later(replying(429, {"message": "Slow down"}, Retry_After=0)), "HTTP 429: Slow down; that is a rate limit"),
        (later(drop), "dropped the connection"),
        (stall, "gave no answer in 1 s; raise --timeout"),
        (replying(200, b"<html>"), "not JSON: <html>"),
        (replying(401, {"error": {"message": f"{KEY} is wrong"}}), "HTTP 401: .the key. is wrong"),
    ],
    ids=["no-logprobs", "500", "429", "dropped", "stalled", "html", "401"],
)
def test_a_bad_answer_is_an_error(engine, interfere, message, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with Server(engine, interfere=interfere) as server:
        done = warm_check(LLAMA, "--server", server.url, "--timeout", 1 if interfere is stall else 60, expect=2)
    assert re.search(f"error: .*{message}", done.stderr), done.stderr
    assert (done.stdout, KEY in done.stderr, "\x1b" in done.stderr) == ("", False, False)


def test_nothing_goes_to_a_redirect_or_a_proxy(engine):
    with Server(engine) as other, Server(engine, interfere=replying(307, {}, Location=other.url)) as server:
        environment = os.environ | dict.fromkeys(["http_proxy", "HTTP_PROXY", "ALL_PROXY"], other.url)
        done = check(LLAMA, "--server", server.url, expect=2, env=environment | {"no_proxy": "", "NO_PROXY": ""})
    assert ("redirects are not followed" in done.stderr, other.received) == (True, [])


def test_the_key_is_sent_and_never_written(monkeypatch):
    monkeypatch.setenv("LAYERBISECT_API_KEY", KEY)
    limits = iter([True, True])

    def limited(handler, _):
        return next(limits, False) and handler.reply(429, {}, Retry_After=0)

    with Server(Engine(LLAMA, hidden_act="relu"), interfere=limited) as server:
        flags = ["--precision", "bf16", "--time-limit", 0, "--html", "page.html"]
        done = check(LLAMA, "--server", f"{server.url}/v1/", *flags, expect=1)
    assert {header for _, header in server.received} == {f"Bearer {KEY}"}
    written = [file.read_bytes() for file in Path().rglob("*") if file.is_file()]
    assert len(written) == 2 and all(
        KEY.encode() not in text for text in [*written, (done.stdout + done.stderr).encode()]
    )
    assert all(word in done.stdout and word in Path("page.html").read_text() for word in ("Trigger", "--replay"))


def test_a_short_context_ends_the_lengths_with_a_notice(engine):
    too_long = {"error": {"message": "the request exceeds the available context size"}}

    def refuse(handler, body):
        return len(body.get("prompt", [])) + body["max_tokens"] > 200 and handler.reply(400, too_long)

    with Server(engine, interfere=refuse) as server:
        report = warm_check(LLAMA, "--server", server.url, "--json").json
    assert "prompts of up to 129 tokens" in report["server"]["passed"]
    assert "A prompt of 257 tokens is past the server's context." in report["notices"]


def test_wrong_calls_fail_at_once(engine):
    with Server(engine) as server:
        pass
    Path("saved.json").write_text('{"requests": [{"prompt": "text"}]}')
    for flags, message in [
        (["--server", server.url], "check that the server is running"),
        (["--server", "localhost:8080"], "--server wants a URL"),
        (["--server", f"http://me:{KEY}@127.0.0.1:{server.server_port}"], "with no user, password or query"),
        (["--server", server.url, "--replay", "saved.json"], "--replay saved.json: is no saved request"),
        (["ours", "--server", server.url], "cannot be used with"),
        ([], "a dump or --server URL"),
    ]:
        said = warm_check(LLAMA, *flags, expect=2).stderr
        assert message in said and KEY not in said, said
