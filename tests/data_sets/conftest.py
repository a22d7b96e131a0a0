import shutil

import pytest

from tests.data_sets import records


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A folder with one for each set. Tests must not change them."""
    return records.unpack(tmp_path_factory.mktemp("recordio"))


@pytest.fixture
def own_copy(recorded, tmp_path):
    return lambda name: shutil.copytree(recorded / name, tmp_path / name)
