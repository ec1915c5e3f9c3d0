"""The bytes of a `RemoteTensorSet`."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiordma import UnsupportedError
from aiordma.rpc._codec import Packer
from aiordma.tensors import RemoteTensorSet

pytestmark = pytest.mark.soft

# Version 1, from docs/protocol.md. It must open for ever.
FIELDS = {
    "magic": b"aiotnsrs".hex(),
    "version": "01",
    "flags": "03",
    "counts": "00000003 00000002 00000001",
    "pages": "00000002 0000000000000009 0000000000000003",
    "first form": "00000002 0000000000000040 02 08",
    "first dtype": b"bfloat16".hex(),
    "first axes": "0000000000000002 0000000000000100 00000001"
    "0000000000000020 fffffffffffffffe 00000000",
    "second form": "00000008 0000000000000000 00 05" + b"int64".hex(),
    "forms": "00000000 00000001 00000000",
    "addresses": "0102030405060708 1112131415161718 2122232425262728",
    "rkeys": "31323334 41424344 51525354",
    "names": "k\0step\0ß\0".encode().hex(),
}
GOLDEN = bytes.fromhex("".join(FIELDS.values()))


def test_version_1():
    remote = RemoteTensorSet.from_bytes(GOLDEN)
    assert remote.shapes == {"k": (2, 32), "step": (), "ß": (2, 32)}
    assert remote.dtypes == {"k": "bfloat16", "step": "int64", "ß": "bfloat16"}
    layout = remote._layout
    assert (layout.addrs[1], layout.rkeys[2]) == (0x1112131415161718, 0x51525354)
    (_, stride, pages), (_, backwards, _) = layout.forms[0].axes
    assert (layout.forms[0].offset, stride, backwards) == (64, 256, -2)
    assert memoryview(pages).cast("q").tolist() == [9, 3]
    assert remote.to_bytes() == pickle.loads(pickle.dumps(remote)).to_bytes() == GOLDEN
    assert b"aiordma.tensors._" not in pickle.dumps(remote)


@pytest.mark.parametrize(
    ("field", "value", "text"),
    [
        ("magic", "00" * 8, "not from RemoteTensorSet"),
        ("version", "02", "version 2"),
        ("flags", "80", "unknown flags"),
        ("counts", "00040001 00000002 00000001", "at most 262144 tensors"),
        ("counts", "00000003 ffffffff 00000001", "too many forms"),
        ("pages", "ffffffff", "too few bytes"),
        ("pages", "00000001 0000000000000009", "wrong size"),
        ("first form", "00000000 0000000000000040 02 08", "malformed dtype"),
        ("first form", "00000002 0000000000000040 41 08", "64 dimensions"),
        ("first dtype", b"bfloat1\n".hex(), "malformed dtype"),
        ("first axes", "00" * 19 + "02" + "00" * 20, "missing list"),
        ("forms", "00000000 00000002 00000000", "missing or unused"),
        ("names", b"k\0step\0k\0".hex(), "a name twice"),
        ("names", b"k\0step\0".hex(), "number of names"),
        ("names", b"k\0step\0a\0b".hex(), "number of names"),
        ("names", b"k\0step\0\xff\0".hex(), "UTF-8"),
    ],
)
def test_what_is_malformed_is_refused_with_its_reason(field, value, text):
    with pytest.raises(ValueError, match=text):
        RemoteTensorSet.from_bytes(bytes.fromhex("".join((FIELDS | {field: value}).values())))


def test_no_part_of_one_is_one_and_neither_is_too_much():
    for size in range(len(GOLDEN)):
        with pytest.raises(ValueError, match="RemoteTensorSet"):
            RemoteTensorSet.from_bytes(GOLDEN[:size])
    with pytest.raises(ValueError, match="at most 67108864 bytes"):
        RemoteTensorSet.from_bytes(bytes((64 << 20) + 1))


@settings(max_examples=200, deadline=None, database=None)
@given(st.dictionaries(st.integers(0, len(GOLDEN) - 1), st.integers(0, 255), max_size=3))
def test_damaged_bytes_are_refused_or_are_a_set_that_can_be_sent_on(damage):
    data = bytes(damage.get(place, byte) for place, byte in enumerate(GOLDEN))
    try:
        remote = RemoteTensorSet.from_bytes(data)
    except ValueError:
        return
    assert RemoteTensorSet.from_bytes(remote.to_bytes()).shapes == remote.shapes


def test_a_released_peer_is_not_sent_one():
    with pytest.raises(UnsupportedError, match="too old to receive this RemoteTensorSet"):
        Packer().frame(0, 0, b"", RemoteTensorSet.from_bytes(GOLDEN))


def test_a_lease_follows_the_counts_and_stays_with_every_view():
    lease = "01 3132333435363738 00004142 5152535455565758"
    data = bytes.fromhex(
        "".join((FIELDS | {"flags": "07", "pages": lease + FIELDS["pages"]}).values())
    )
    remote = RemoteTensorSet.from_bytes(data)
    assert remote.to_bytes() == data
    assert bytes.fromhex(lease) in remote.subset(["k"]).pages([1]).narrow(1, 0, 1).to_bytes()
    with pytest.raises(ValueError, match="lease is malformed"):
        RemoteTensorSet.from_bytes(data.replace(b"\x0112345678", b"\x0212345678"))


DEVICES = {
    "flags": "0b",
    "pages": "02 02 6162636465666768 7172737475767778 000304 010400" + FIELDS["pages"],
    "rkeys": FIELDS["rkeys"] + "00000001 00000002 00000003" + "01 00 01",
}


def test_each_device_has_its_own_keys_and_distances_in_every_view():
    data = bytes.fromhex("".join((FIELDS | DEVICES).values()))
    assert RemoteTensorSet.from_bytes(data).to_bytes() == data
    view = RemoteTensorSet.from_bytes(data).subset(["ß", "step"])
    layout = RemoteTensorSet.from_bytes(view.to_bytes())._layout
    assert list(layout.devices) == [0x6162636465666768, 0x7172737475767778]
    assert list(layout.rkeys) == [0x51525354, 0x41424344, 3, 2]
    assert [layout.homes[home] for home in layout.home_of] == [(True, b"\4\0"), (False, b"\3\4")]


@pytest.mark.parametrize(
    ("field", "value", "text"),
    [
        ("pages", "00 00", "no device"),
        ("pages", "02 00" + "61" * 16, "a device twice"),
        ("rkeys", "00" * 24 + "00 02 00", "a missing home"),
    ],
)
def test_malformed_devices_are_refused(field, value, text):
    fields = FIELDS | DEVICES | {field: value}
    with pytest.raises(ValueError, match=text):
        RemoteTensorSet.from_bytes(bytes.fromhex("".join(fields.values())))
