import pytest


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    """The folder of a LoRA adapter for `checkpoint`."""
    from tests.support import adapters  # It needs peft, which most tests in this folder do not.

    return adapters.save(tmp_path_factory.mktemp("lora"), checkpoint)


@pytest.fixture(scope="module")
def tuned(checkpoint, adapter):
    """PEFT's model with that adapter."""
    from tests.support import adapters

    return adapters.reference(checkpoint, adapter)
