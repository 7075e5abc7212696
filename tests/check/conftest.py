import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has a cache and a current folder of its own, and no key."""
    monkeypatch.setenv("LAYERBISECT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("LAYERBISECT_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache" / "references"
