import pytest
from ports import GOLDEN, port
from support import compare, probe


@pytest.fixture
def ours(tmp_path):
    return tmp_path / "ours"


@pytest.fixture
def baseline(tmp_path):
    """Every row of GOLDEN agrees in it."""
    path = tmp_path / "baseline.json"
    compare(GOLDEN, port(tmp_path / "healthy"), "--baseline", path, "--update-baseline")
    return path


@pytest.fixture(scope="session")
def faulty_pair(tmp_path_factory):
    """The built-in model and picture, healthy and without its q/k norm."""
    folder = tmp_path_factory.mktemp("page")
    probe("--dump", folder / "ref", "--decode", 3)
    probe("--dump", folder / "ours", "--decode", 3, "--fault", "qk-norm-missing")
    return folder / "ref", folder / "ours"
