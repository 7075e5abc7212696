import pytest
from support import MODELS, reference
from support.llama_cpp import build, install


@pytest.fixture(scope="session")
def llama_ref(tmp_path_factory):
    """Every tap of the tiny Llama, with three decode steps."""
    folder = tmp_path_factory.mktemp("llama") / "ref"
    reference(MODELS / "llama", "--taps", "all", "--decode", 3, "--dump", folder)
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    """The prefix of an installed llama.cpp, once llama-capture is built against it."""
    build(prefix := install())
    return prefix
