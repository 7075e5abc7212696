import pytest
from support import MODELS, reference


@pytest.fixture(scope="session")
def llama_ref(tmp_path_factory):
    """Every tap of the tiny Llama, with three decode steps."""
    folder = tmp_path_factory.mktemp("llama") / "ref"
    reference(MODELS / "llama", "--taps", "all", "--decode", 3, "--dump", folder)
    return folder
