import shutil
import sys

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems():
    # Hypothesis reads every module's `__file__`. SpeechBrain's stand-ins for its moved modules
    # answer by importing optional packages, which ends the whole session if one is missing.
    for name, module in list(sys.modules.items()):
        if type(module).__module__ == "speechbrain.utils.importutils":
            del sys.modules[name]


@pytest.fixture
def scratch(tmp_path):
    """For gigabytes, which pytest would otherwise keep."""
    yield tmp_path
    shutil.rmtree(tmp_path)
