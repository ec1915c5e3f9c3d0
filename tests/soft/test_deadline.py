"""The suite's own deadline."""

import pytest

pytestmark = pytest.mark.soft


def test_a_test_that_hangs_with_the_gil_held_is_ended(pytester, pytestconfig):
    assert pytestconfig.getini("faulthandler_timeout")
    exits = pytestconfig.getini("faulthandler_exit_on_timeout")
    pytester.makepyfile("import ctypes\ndef test_hang(): ctypes.PyDLL(None).pause()")
    result = pytester.runpytest_subprocess(
        "-o", "faulthandler_timeout=0.2", "-o", f"faulthandler_exit_on_timeout={exits}", timeout=60
    )
    assert result.ret != 0
    result.stderr.fnmatch_lines(["Timeout*", "*in test_hang"])
