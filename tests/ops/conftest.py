import pytest

from tests import levels


@pytest.fixture(params=levels.NATIVE)
def native(request):
    """Each instruction set that this processor has."""
    return levels.backend_named(request.param)


@pytest.fixture(params=levels.EXACT)
def exact(request):
    """The kernels on which a row's bits do not depend on its batch."""
    return levels.backend_named(request.param)


@pytest.fixture(params=[level for level in levels.ALL if level != "turing"])
def decoder(request):
    """For what is the same on Ampere and on Turing."""
    return levels.backend_named(request.param)


@pytest.fixture(params=levels.ALL)
def backend(request):
    return levels.backend_named(request.param)
