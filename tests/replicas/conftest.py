import pytest

from tests.support import tiny


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """Its answers can be long enough to be interrupted."""
    return tiny.save(tmp_path_factory.mktemp("llama"), max_position_embeddings=4096)
