"""`aiordma doctor`, facing real faults where the lab can cause them."""

import os
import subprocess
from dataclasses import replace
from ipaddress import ip_address

import pytest
from click.testing import CliRunner
from helpers import PYTHON

from aiordma import Gid, GidType, list_devices
from aiordma.cli import main
from aiordma.cli._doctor import host, ports

DOCTOR = [*PYTHON, "-m", "aiordma", "doctor"]


def doctor(*words):
    result = CliRunner().invoke(main, ["doctor", *words], catch_exceptions=False)
    return result.exit_code, " ".join(result.stdout.split())


def doctor_under(*prefix, **options):
    result = subprocess.run([*prefix, *DOCTOR], capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr
    return result.returncode, " ".join(result.stdout.split())


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def test_the_soft_device_passes_with_a_warning():
    status, text = doctor("--device", "soft")
    assert status == 0
    assert "is not RDMA" in text
    assert "ok transfer soft" in text


def test_a_host_with_no_device_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "SYSFS", tmp_path)
    status, text = doctor("--device", "hardware")
    assert status == 1
    assert "FAIL devices the kernel has no RDMA device. Cure:" in text
    assert "transfer" not in text


@pytest.mark.soft
def test_a_library_that_does_not_load(tmp_path):
    (tmp_path / "librdmacm.so.1").touch()
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "AIORDMA_DEVICE": "hardware"}
    status, text = doctor_under(env=env)
    assert status == 1
    assert "FAIL libraries cannot load librdmacm.so.1" in text
    assert "apt install librdmacm1" in text


@pytest.mark.parametrize(
    ("transport", "active", "addresses", "mtu", "cures"),
    [
        ("infiniband", False, [], 4096, ["subnet manager"]),
        ("infiniband", True, [], 4096, ["ib_ipoib"]),
        ("infiniband", True, ["10.0.0.1"], 2048, []),
        ("roce", True, ["fd00::"], 1024, ["Enable RoCE v2", "mtu 9000"]),
        ("iwarp", True, [], 1024, ["ip address add"]),
        ("iwarp", True, ["10.0.0.1"], 1024, []),
    ],
)
def test_ports_of_each_transport(transport, active, addresses, mtu, cures):
    soft = list_devices()[-1]
    port = replace(soft.ports[0], active=active, ethernet=transport != "infiniband", mtu=mtu)
    gid_type = GidType.ROCE_V1 if transport == "roce" else GidType.IB
    device = replace(
        soft,
        capabilities=replace(soft.capabilities, transport=transport),
        gids={1: [Gid(index=0, raw=b"\xfd" + bytes(15), type=gid_type)]},
        addresses={1: list(map(ip_address, addresses))},
    )
    found = [finding.cure for finding in ports._check_port(device, port) if finding.cure]
    assert len(found) == len(cures)
    assert all(cure in text for cure, text in zip(cures, found, strict=True))


@pytest.mark.verbs
def test_the_lab_is_healthy():
    status, text = doctor()
    assert status == 0, text
    assert f"{os.environ['AIORDMA_DEVICE']} (RDMA in software" in text
    assert os.environ["AIORDMA_LAB_ADDRESS"] in text
    assert f"ok transfer {os.environ['AIORDMA_DEVICE']}" in text


@pytest.mark.verbs
def test_an_unknown_device():
    status, text = doctor("--device", "mlx5_9")
    assert status == 1
    assert f"one of: {os.environ['AIORDMA_DEVICE']}" in text


@pytest.mark.verbs
def test_a_low_locked_memory_limit():
    limited = ["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"]
    status, text = doctor_under(*limited)
    assert status == 1
    assert "FAIL locked memory the limit is 64 KiB" in text
    assert "ulimit -l unlimited" in text
    assert "FAIL transfer" in text


@pytest.mark.verbs
@pytest.mark.parametrize(
    ("hidden", "finding", "cure"),
    [
        ("/dev/infiniband", "FAIL device files /dev/infiniband/uverbs", "--device /dev/infiniband"),
        ("/etc/libibverbs.d", "FAIL libraries libibverbs has no provider", "ibverbs-providers"),
    ],
)
def test_what_a_container_lacks(hidden, finding, cure):
    script = f'mount -t tmpfs none {hidden} && exec "$@"'
    status, text = doctor_under("unshare", "--mount", "sh", "-c", script, "sh")
    assert status == 1
    assert finding in text
    assert cure in text


@pytest.fixture
def second_device():
    """`rxe9`, on an interface that is down and has no address."""
    shell("ip link add spare0 type dummy; rdma link add rxe9 type rxe netdev spare0")
    yield
    shell("rdma link delete rxe9; ip link delete spare0")


@pytest.mark.verbs
@pytest.mark.usefixtures("second_device")
def test_a_port_that_is_down_and_then_has_no_address():
    status, text = doctor("--device", "rxe9")
    assert status == 1
    assert "FAIL port state rxe9 port 1 is down" in text
    assert "ip link set spare0 up" in text

    shell("ip link set spare0 up")
    status, text = doctor("--device", "rxe9")
    assert status == 1
    assert "FAIL address rxe9 port 1 has no routable IP address" in text

    # In a process of its own: librdmacm would keep rxe9 open in this one.
    status, text = doctor_under("env", "AIORDMA_DEVICE=hardware")
    assert status == 0, text
    assert "warn address rxe9" in text
