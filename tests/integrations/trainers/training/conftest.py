import pytest


@pytest.fixture(autouse=True)
def _one_thread():
    pytest.importorskip("torch").set_num_threads(1)  # The peers' workers can't fork otherwise.
