"""Where NICs, GPUs and memory are, and which NICs reach a peer."""

import dataclasses
import json
import mmap
from ipaddress import ip_address
from pathlib import Path

import pytest
from click.testing import CliRunner
from sysfs_trees import FLAT, TWO_SOCKETS, make_tree

import aiordma
from aiordma._cm import nics_toward, routes
from aiordma._core import Distance, Place, distance, nodes_of, place_of_gpu, place_of_nic, topology
from aiordma._engine import address_of
from aiordma.cli import _kinds, main

pytestmark = pytest.mark.soft


@pytest.fixture
def host(tmp_path, monkeypatch):
    def become(text):
        monkeypatch.setattr(topology, "SYSFS", make_tree(tmp_path, text))
        monkeypatch.setattr(_kinds, "SYSFS", tmp_path / "class/infiniband")

    return become


def distances(place, count):
    return [distance(place, place_of_nic(f"mlx5_{n}")).name for n in range(count)]


@pytest.mark.parametrize("bus_id", ["0000:1b:00.0", "0000:1B:00.0", "00000000:1B:00.0"])
def test_a_gpus_distances(host, bus_id):
    host(TWO_SOCKETS)
    assert distances(place_of_gpu(bus_id), 5) == [
        "SWITCH",
        "SWITCHES",
        "HOST_BRIDGE",
        "NODE",
        "FAR",
    ]


def test_host_memory_is_near_its_own_nodes_nics(host):
    host(TWO_SOCKETS)
    assert distances(Place(1), 6) == ["FAR"] * 4 + ["NODE"] * 2
    assert distances(Place(None), 6) == ["NODE"] * 6


def test_a_flat_bus_prefers_none_and_what_is_not_on_pci_has_no_place(host):
    host(FLAT)
    assert distances(place_of_gpu("0000:00:07.0"), 2) == ["HOST_BRIDGE"] * 2
    assert distance(Place(1), place_of_nic("mlx5_0")) is Distance.NODE
    assert place_of_nic("rxe0") == place_of_nic("gone") == place_of_gpu("0000:ff:00.0") == Place()


def test_the_node_of_memory():
    with (
        mmap.mmap(-1, 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as pages,
        memoryview(pages) as view,
    ):
        view[0] = 1
        touched, untouched = nodes_of([address_of(view), address_of(view) + mmap.PAGESIZE])
    if touched is None:
        pytest.skip("this kernel or its sandbox has no move_pages")
    assert untouched is None
    assert Path(f"/sys/devices/system/node/node{touched}").exists() or touched == 0


def test_devices_shows_the_topology(host, monkeypatch):
    host(TWO_SOCKETS)
    soft = aiordma.list_devices()[-1]
    nics = [dataclasses.replace(soft, name=f"mlx5_{n}") for n in range(6)]
    monkeypatch.setattr("aiordma.list_devices", lambda: [*nics, soft])
    rows = [line.split() for line in CliRunner().invoke(main, ["devices"]).stdout.splitlines()]
    assert ["mlx5_3", "0000:38:00.0", "0", "pci0000:37"] in rows
    assert [row for row in rows if row[:1] == ["GPU"]] == [
        ["GPU", "0000:1b:00.0", "0", "pci0000:15", "mlx5_0", "(switch)"],
        ["GPU", "0000:b8:00.0", "1", "pci0000:b7", "mlx5_4,mlx5_5", "(node)"],
    ]
    found = json.loads(CliRunner().invoke(main, ["devices", "--json"]).stdout)
    assert found["devices"][4]["pci_path"] == ["pci0000:97", "0000:97:01.0", "0000:98:00.0"]
    assert (found["gpus"][0]["numa_node"], found["gpus"][0]["nearest"]) == (0, ["mlx5_0"])


@pytest.mark.parametrize(
    ("peer", "nics"),
    [
        ("10.1.0.9", "ab"),  # one subnet, which has two of our NICs
        ("10.1.0.2", "b"),
        ("10.2.0.9", "c"),
        ("fd00::9", "c"),
        ("127.0.0.9", "d"),  # by its route
    ],
)
def test_the_nics_toward_a_peer(tmp_path, monkeypatch, peer, nics):
    monkeypatch.setattr(routes, "ROUTES", tmp_path / "route")
    routes.ROUTES.write_text(
        "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n"
        "eth0 00000000 0100090A 0003 0 0 0 00000000 0 0 0\n"
        "ib0 0000010A 00000000 0001 0 0 0 00FFFFFF 0 0 0\n"
        "ib2 0000020A 00000000 0001 0 0 0 00FFFFFF 0 0 0\n"
    )
    own = {"a": "10.1.0.1", "b": "10.1.0.2", "c": "10.2.0.1 fd00::1", "d": "127.0.0.1"}
    own = {nic: list(map(ip_address, text.split())) for nic, text in own.items()}
    assert nics_toward(ip_address(peer), own) == list(nics)
