"""What holds whether or not pyverbs is installed."""

import subprocess

import pytest
from helpers import PYTHON

import aiordma


def test_importing_neither_loads_pyverbs_nor_sets_up_logging():
    code = (
        "import logging, sys, aiordma.pyverbs;"
        "print('pyverbs' in sys.modules, logging.root.handlers, logging.root.level)"
    )
    assert subprocess.check_output([*PYTHON, "-c", code], text=True) == "False [] 30\n"


@pytest.mark.anyio
async def test_a_class_that_only_has_the_name_is_refused():
    class QP:
        pass

    with pytest.raises(TypeError, match="expected a pyverbs QP"):
        await aiordma.pyverbs.adopt(QP())
