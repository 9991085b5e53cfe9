import pytest

from ..tiny_policy import save_tiny_policy


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_tiny_policy(tmp_path_factory.mktemp("model"))
