import pytest

from tools.ptxrun import selftest

pytestmark = pytest.mark.ptx


@pytest.mark.parametrize("name", selftest.TESTS)
def test_the_tool_on_kernels_with_known_answers(name):
    selftest.TESTS[name]()
