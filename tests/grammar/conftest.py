import pytest

from tests.grammar.walker import Walker


@pytest.fixture(scope="session")
def walker():
    return Walker()
