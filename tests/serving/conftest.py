import pytest
from serving.worlds import World


@pytest.fixture(scope="session")
def clicks():
    return World(impressions=False)


@pytest.fixture(scope="session")
def impressions():
    return World(impressions=True)


@pytest.fixture(params=["clicks", "impressions"])
def world(request):
    return request.getfixturevalue(request.param)
