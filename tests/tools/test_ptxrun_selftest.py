import pytest

from tools.ptxrun import selftest
from tools.ptxrun.ptx import PtxError, parse

pytestmark = pytest.mark.ptx


@pytest.mark.parametrize("name", selftest.TESTS)
def test_the_tool_on_kernels_with_known_answers(name):
    selftest.TESTS[name]()


def test_a_stack_is_refused_only_if_it_is_used():
    ptx = ".entry k() .reqntid 32 {\n.local .align 1 .b8 __local_depot0[1];\n.reg .b64 %SPL;\nBODY\n}"
    assert parse(ptx.replace("BODY", "")).opcodes == ["ret"]
    with pytest.raises(PtxError, match=r"not supported: `mov\.b64 %SPL, __local_depot0`"):
        parse(ptx.replace("BODY", "mov.b64 %SPL, __local_depot0;"))
