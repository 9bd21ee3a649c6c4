import shutil

import pytest


@pytest.fixture
def scratch(tmp_path):
    """For gigabytes, which pytest would otherwise keep."""
    yield tmp_path
    shutil.rmtree(tmp_path)
