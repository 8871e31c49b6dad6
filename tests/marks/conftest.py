import pytest
from marks.logs import KINDS, world_of


@pytest.fixture(params=KINDS)
def world(request):
    return world_of(request.param)


@pytest.fixture
def ads():
    return world_of("ads")
