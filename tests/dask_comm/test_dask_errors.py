"""Importing Dask changes how the whole process copies and pickles exceptions."""

import copy
import errno
import pickle

import pytest

import aiordma
from aiordma import rpc

pytestmark = [pytest.mark.dask, pytest.mark.soft]


@pytest.mark.parametrize(
    "error",
    [
        aiordma.ConnectionLostError("lost"),
        aiordma.ConnectError("refused", b"why"),
        aiordma.CompletionError("failed", aiordma.Status.REM_ACCESS_ERR),
        rpc.RemoteError("KeyError", "no such key"),
    ],
    ids=repr,
)
def test_one_calls_verdict_does_not_reach_anothers_error(error):
    from tblib import pickling_support

    pickling_support.install(type(error))  # as `import distributed` does, for every exception
    error.safe_to_retry = False
    twin = copy.copy(error)
    assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
    twin.safe_to_retry = True
    assert not error.safe_to_retry
    assert pickle.loads(pickle.dumps(twin)).safe_to_retry


def test_a_copy_keeps_the_errno():
    error = aiordma.ConnectError("refused")
    error.errno = errno.ECONNREFUSED
    assert copy.copy(error).errno == errno.ECONNREFUSED
