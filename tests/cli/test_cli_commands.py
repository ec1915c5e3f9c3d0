"""`aiordma` and `aiordma devices`, in this process."""

import json
import os
import runpy
from importlib.metadata import version

import click
import pytest
from click.testing import CliRunner

from aiordma.cli import _kinds, _options, main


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
    found = json.loads(aiordma("devices", "--json").stdout)["devices"]
    assert found[-1] == {"name": "soft", "kind": "tcp", "ports": [port]}


@pytest.mark.verbs
def test_devices_says_that_soft_roce_is_software():
    row = aiordma("devices").stdout.splitlines()[1].split()
    assert row[:5] == ["rxe0", "software", "1", "active", "ethernet"]
    assert os.environ["AIORDMA_LAB_ADDRESS"] in row


@pytest.mark.parametrize(
    ("name", "entries", "kind"),
    [
        ("mlx5_0", ["device"], "hardware"),
        ("renamed", ["device", "parent"], "software"),
        ("siw0", ["device"], "software"),
        ("virtual", [], "software"),
    ],
)
def test_only_a_device_of_its_own_on_a_bus_is_hardware(name, entries, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(_kinds, "SYSFS", tmp_path)
    for entry in entries:
        (tmp_path / name / entry).mkdir(parents=True)
    assert _kinds.kind_of(name) == kind
