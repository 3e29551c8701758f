import pytest

from tests.gpu.bare import Checkout, bare_python


@pytest.fixture(scope="session")
def python_of_a_bare_machine(tmp_path_factory):
    return bare_python(tmp_path_factory.mktemp("bare"))


@pytest.fixture
def checkout(bubblewrap, python_of_a_bare_machine, tmp_path):
    return Checkout(tmp_path, python_of_a_bare_machine)
