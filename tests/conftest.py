import pytest

pytest.register_assert_rewrite("support")

from layerbisect.reference.devices import settle_vector_math  # noqa: E402
from support import download  # noqa: E402

settle_vector_math()  # for the oracles that run in this process


@pytest.fixture(scope="session")
def smolvlm():
    """The id of the real vision-language model, once it is in the Hugging Face cache."""
    return download("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def smollm():
    """The id of the real text-only model, once it is in the Hugging Face cache."""
    return download("HuggingFaceTB/SmolLM2-135M-Instruct")
