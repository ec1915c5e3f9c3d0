"""`aiordma` and `aiordma devices`, in this process."""

import dataclasses
import json
import os
import runpy
from importlib.metadata import version

import click
import pytest
from click.testing import CliRunner

from aiordma import list_devices
from aiordma.cli import _describe, _kinds, _options, main


def aiordma(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False)


def test_version():
    assert aiordma("--version").stdout == f"aiordma, version {version('aiordma')}\n"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("bench --size lots", "a size such as 64k"),
        ("bench --size 0", "from 1 to 4096"),
        ("bench --size 5k", "from 1 to 4096"),
        ("bench --bulk-size 2GiB", "from 1 to 1073741824"),
        ("bench --seconds 0", "--seconds"),
        ("bench --seconds nan", "not a duration"),
        ("bench --loop curio", "asyncio"),
        ("bench --port 7000", "needs a HOST or --listen"),
        ("bench 127.0.0.1 --port 0", "the port that the server printed"),
        ("bench 127.0.0.1:7000", "127.0.0.1 --port 7000"),
        ("bench --listen [::1]:7000", "[::1] --port 7000"),
        ("bench 127.0.0.1 --listen 127.0.0.1", "is for the client"),
        ("bench --listen 127.0.0.1 --json", "is for the client"),
        ("check --only everything", "'wake-ups'"),
        ("check --timeout nan", "not a duration"),
        ("check 127.0.0.1:7000", "127.0.0.1 --port 7000"),
        ("check --listen --only send", "is for the client"),
        ("check --port 7000", "needs a HOST or --listen"),
        ("ping 127.0.0.1", "Missing argument 'PORT'"),
        ("ping 127.0.0.1:7000", "by itself: 127.0.0.1 7000"),
        ("ping 127.0.0.1 7000 --count 0", "--count"),
        ("ping 127.0.0.1 7000 --secret-file /no/such/file", "No such file"),
    ],
)
def test_a_wrong_option_is_a_usage_error(words, complaint):
    result = aiordma(*words.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_it_loads_where_clicks_types_are_not_generic(monkeypatch):
    monkeypatch.setattr(click, "ParamType", type("ParamType", (), {}))  # as in click 8.2
    runpy.run_path(_options.__file__)


def test_devices_says_that_soft_is_not_rdma():
    text = aiordma("devices").stdout
    assert ["soft", "tcp", "1", "active"] in [line.split()[:4] for line in text.splitlines()]
    assert "not RDMA" in text


def test_devices_json():
    gid = {"index": 0, "type": "roce_v2", "address": "127.0.0.1"}
    port = {"number": 1, "active": True, "link": "ethernet", "mtu": 4096, "lid": 0, "gids": [gid]}
    port |= {"addresses": ["127.0.0.1"], "max_message": 1 << 30, "rate": None}
    soft = json.loads(aiordma("devices", "--json").stdout)["devices"][-1]
    assert soft.pop("capabilities") == dataclasses.asdict(list_devices()[-1].capabilities)
    unknown = dict.fromkeys(["driver", "firmware", "model", "numa_node"]) | {"pci_path": []}
    assert soft == {"name": "soft", "kind": "tcp", "ports": [port], **unknown}


def test_devices_that_are_alike_share_a_column_of_capabilities(monkeypatch):
    soft = list_devices()[-1]
    lesser = dataclasses.replace(soft.capabilities, atomics=False)
    nics = [dataclasses.replace(soft, name=name, capabilities=lesser) for name in ("a0", "a1")]
    monkeypatch.setattr("aiordma.list_devices", lambda: [*nics, soft])
    rows = [line.split() for line in aiordma("devices").stdout.splitlines()]
    assert ["CAPABILITY", "a0,a1", "soft"] in rows
    assert ["atomics", "no", "yes"] in rows


def test_a_nics_driver_and_firmware_come_from_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(_kinds, "SYSFS", tmp_path)
    for name, text in {
        "drivers/mlx5_core/module/version": "24.10",
        "nic/fw_ver": "28.39.1002",
        "nic/hca_type": "MT4129",
        "nic/device/vendor": "0x15b3",
        "nic/device/device": "0x1021",
        "nic/ports/1/rate": "400 Gb/sec (4X NDR)",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "nic/device/driver").symlink_to(tmp_path / "drivers/mlx5_core")
    facts = _describe.describe(dataclasses.replace(list_devices()[-1], name="nic"))
    assert (facts.driver, facts.firmware) == ("mlx5_core 24.10", "28.39.1002")
    assert (facts.model, facts.ports[0].rate) == ("MT4129 PCI 15b3:1021", "400 Gb/sec (4X NDR)")


@pytest.mark.verbs
def test_devices_says_that_the_labs_device_is_software():
    row = aiordma("devices").stdout.splitlines()[1].split()
    assert row[:5] == [os.environ["AIORDMA_DEVICE"], "software", "1", "active", "ethernet"]
    assert os.environ["AIORDMA_LAB_ADDRESS"] in row


@pytest.mark.parametrize(
    ("name", "entries", "kind"),
    [
        ("mlx5_0", ["device"], "hardware"),
        ("renamed", ["device", "parent"], "software"),
        ("siw0", ["device"], "software"),
        ("virtual", [], "software"),
        ("soft:cxgb4", [], "tcp"),
    ],
)
def test_only_a_device_of_its_own_on_a_bus_is_hardware(name, entries, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(_kinds, "SYSFS", tmp_path)
    for entry in entries:
        (tmp_path / name / entry).mkdir(parents=True)
    assert _kinds.kind_of(name) == kind
