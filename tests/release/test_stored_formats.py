"""What a release has stored still opens."""

import errno
import pickle
from pathlib import Path

import pytest
from release.stored_values import VALUES

import aiordma

pytestmark = pytest.mark.soft

LINES = Path(__file__).with_name("pickles.txt").read_text().splitlines()
PICKLES = [
    (line.split()[0], bytes.fromhex(line.split()[1])) for line in LINES if not line.startswith("#")
]
LAYOUTS = {
    "RemoteRegion": "0102030405060708 0000000000001112 21222324",
    "QPAddress": "00010203 00111213 2122 0400 303132333435363738393a3b3c3d3e3f",
}
# A stream's errors, whose own classes are private.
STREAM_ERRORS = {
    "BrokenPipeError": (BrokenPipeError, aiordma.PeerClosedError, errno.EPIPE),
    "ConnectionResetError": (ConnectionResetError, aiordma.ConnectionLostError, errno.ECONNRESET),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_to_bytes(name):
    value, data = VALUES[name], bytes.fromhex(LAYOUTS[name])
    assert value.to_bytes() == data
    assert type(value).from_bytes(data) == value
    assert len(data) == value.NBYTES


@pytest.mark.parametrize(("name", "data"), PICKLES, ids=[name for name, _ in PICKLES])
def test_a_released_pickle_loads(name, data):
    loaded = pickle.loads(data)
    if name in STREAM_ERRORS:
        built_in, ours, code = STREAM_ERRORS[name]
        assert isinstance(loaded, built_in)
        assert isinstance(loaded, ours)
        assert (loaded.errno, loaded.strerror) == (code, "why")
        return
    value = VALUES[name]
    assert type(loaded) is type(value)
    if isinstance(value, Exception):
        assert (loaded.args, vars(loaded)) == (value.args, vars(value))
    else:
        assert loaded == value


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_address_is_pickled_as_it_was(name):
    """So that a peer on an older release can load it."""
    assert (name, pickle.dumps(VALUES[name], 4)) in PICKLES


def test_the_enums_keep_their_numbers():
    """From Python 3.12 on, their pickles hold the number."""
    assert [aiordma.Access(bit).name for bit in (1, 2, 4, 8)] == [
        "LOCAL_WRITE",
        "REMOTE_WRITE",
        "REMOTE_READ",
        "REMOTE_ATOMIC",
    ]
    assert [aiordma.GidType(code).name for code in range(3)] == ["IB", "ROCE_V1", "ROCE_V2"]
    names = (
        "SUCCESS LOC_LEN_ERR LOC_QP_OP_ERR LOC_EEC_OP_ERR LOC_PROT_ERR WR_FLUSH_ERR MW_BIND_ERR "
        "BAD_RESP_ERR LOC_ACCESS_ERR REM_INV_REQ_ERR REM_ACCESS_ERR REM_OP_ERR RETRY_EXC_ERR "
        "RNR_RETRY_EXC_ERR LOC_RDD_VIOL_ERR REM_INV_RD_REQ_ERR REM_ABORT_ERR INV_EECN_ERR "
        "INV_EEC_STATE_ERR FATAL_ERR RESP_TIMEOUT_ERR GENERAL_ERR TM_ERR TM_RNDV_INCOMPLETE"
    )
    assert " ".join(aiordma.Status(code).name for code in range(24)) == names
