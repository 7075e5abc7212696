import pytest
from any_port import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the tiny model of an architecture, with its reference. Each is made once."""
    made = {}

    def get(model_type):
        if model_type not in made:
            made[model_type] = Tiny(model_type, tmp_path_factory.mktemp(model_type))
        return made[model_type]

    return get
