"""A pytest plugin that keeps the modules of other tests out of a pool's sight.

A pool reads the globals of the user's own modules, to warn of shared state and missed settings.
With a hundred test modules collected, that takes most of a short test's time. A module without
source is not the user's, so all but the running one pose as compiled files.
"""

import pytest


def pytest_itemcollected(item):
    item.module.__file__ = f"{item.path}c"


@pytest.fixture(scope="module", autouse=True)
def _the_running_module_has_source(request):
    request.module.__file__ = str(request.path)
    yield
    request.module.__file__ = f"{request.path}c"
