import pytest

from tests.support.talk import KINDS


@pytest.fixture(params=KINDS)
def kind(request):
    """Whether environments run on threads or as tasks."""
    return request.param
