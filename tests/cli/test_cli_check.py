"""`aiordma check`. The client runs in this process, where a test can make its NIC misbehave."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager

import pytest
from click.testing import CliRunner
from helpers import PYTHON, on_soft

from aiordma._drivers.soft.cq import SoftCq
from aiordma._drivers.soft.memory import KeyTable
from aiordma._drivers.soft.qp import SoftQp
from aiordma.cli import main
from aiordma.cli._check import facts, runner
from aiordma.cli._check.catalogue import CHECKS
from aiordma.cli._check.trial import Check

CHECK = [*PYTHON, "-m", "aiordma", "check"]
PATIENT = ["--timeout", "200"]


def check(*words):
    return CliRunner().invoke(main, ["check", *map(str, words)], catch_exceptions=False)


def only(*names):
    return [word for name in names for word in ("--only", name)]


def results(outcome):
    """By name and acting end."""
    return {(each["name"], each["actor"]): each for each in json.loads(outcome.stdout)["checks"]}


def failures(outcome):
    return {key: each["errors"] for key, each in results(outcome).items() if each["errors"]}


@contextmanager
def server(*words, prefix=()):
    """Gives the process and its port."""
    command = [*prefix, *CHECK, "--listen", *words, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process, int(process.stderr.readline().split()[-1])
        finally:
            process.kill()


@pytest.mark.soft
def test_a_sound_device_passes_everything_that_it_claims():
    outcome = check("--json", *PATIENT)
    assert (outcome.exit_code, failures(outcome)) == (0, {})
    report = json.loads(outcome.stdout)
    assert (report["passed"], report["failed"]) == (True, [])
    assert len(report["checks"]) == 2 * len(CHECKS)
    if os.environ["AIORDMA_DEVICE"] == "soft":
        assert {c["name"] for c in report["checks"] if c["status"] != "passed"} == {"unsupported"}
    for role in ("client", "server"):
        assert report[role]["device"]["kind"] == "tcp"
        assert report[role]["host"]["kernel"].startswith(os.uname().release)
        assert report["speed"][role]["read_bytes_per_second"] > 0


def test_the_text_gives_the_devices_the_checks_and_the_verdict():
    outcome = check(*only("speed"), *PATIENT)
    text = " ".join(outcome.stdout.split())
    kind = "tcp" if on_soft() else "software"
    assert outcome.exit_code == 0, text
    assert f"device {os.environ['AIORDMA_DEVICE']} ({kind})" in text
    assert "connect passed passed speed passed passed" in text
    assert "write bandwidth 1 MiB" in text
    assert text.endswith("say nothing about an RDMA NIC. PASSED (4 passed)")


@pytest.mark.two_hosts
def test_between_two_hosts():
    with server(prefix=["lab-peer"]) as (process, port):
        quick = only("send", "read", "protection", "close", "rpc")  # all of them take minutes here
        peer = os.environ["AIORDMA_LAB_PEER_ADDRESS"]
        outcome = check(peer, "--port", port, "--json", *quick, *PATIENT)
        assert (outcome.exit_code, failures(outcome)) == (0, {})
        assert process.communicate()[0].splitlines()[-1].startswith("PASSED")
    assert process.returncode == 0
    end = json.loads(outcome.stdout)["server"]
    assert end["device"]["address"] == os.environ["AIORDMA_LAB_PEER_ADDRESS"]
    assert end["host"]["libibverbs"].startswith("1.")


def corrupt_what_arrives(monkeypatch, size):
    """Flip a bit in sends and reads of this size."""
    scatter = KeyTable.scatter

    def flipped(self, sges, offset, data, *access):
        if len(data) == size:
            data = bytes(data[:-1]) + bytes([data[-1] ^ 1])
        return scatter(self, sges, offset, data, *access)

    monkeypatch.setattr(KeyTable, "scatter", flipped)


@pytest.mark.soft
def test_corruption_at_one_size_is_named_and_hides_no_other_check(monkeypatch):
    corrupt_what_arrives(monkeypatch, 1025)
    outcome = check(*only("send", "post-recv", "write", "read", "close"), "--json", *PATIENT)
    assert outcome.exit_code == 1
    assert json.loads(outcome.stdout)["failed"] == ["send", "post-recv", "read"]
    found = failures(outcome)
    assert set(found) == {("send", "server"), ("post-recv", "server"), ("read", "client")}
    for errors in found.values():
        assert list(errors) == ["client"]
        assert errors["client"].startswith("byte 1024 of ")
        assert "of 1025 bytes" in errors["client"]
    assert results(outcome)["close", "server"]["status"] == "passed"


@pytest.mark.soft
def test_both_ends_print_the_failure(monkeypatch):
    corrupt_what_arrives(monkeypatch, 97)
    with server("127.0.0.1") as (process, port):
        outcome = check("127.0.0.1", "--port", port, *only("read"), *PATIENT)
        theirs, _ = process.communicate()
    assert (outcome.exit_code, process.returncode) == (1, 1)
    assert theirs == outcome.stdout
    assert "FAILED read, client to server\n  on the client: byte 96 of" in theirs
    assert theirs.endswith("FAILED: read (3 passed, 1 failed)\n")


@pytest.mark.soft
def test_a_write_past_its_end_is_found(monkeypatch):
    remote_view = KeyTable.remote_view

    def spilling(self, rkey, addr, nbytes, access):
        if nbytes == 65:
            remote_view(self, rkey, addr + nbytes, 1, access)[0] = 0
        return remote_view(self, rkey, addr, nbytes, access)

    monkeypatch.setattr(KeyTable, "remote_view", spilling)
    [(key, errors)] = failures(check(*only("write"), "--json", *PATIENT)).items()
    assert key == ("write", "server")
    assert "the gap after a region's write of 65 bytes" in errors["client"]


@pytest.mark.soft
def test_a_nic_that_ignores_access_flags_is_found(monkeypatch):
    remote_view = KeyTable.remote_view
    monkeypatch.setattr(KeyTable, "remote_view", lambda *given: remote_view(*given[:-1], 0))
    [(key, errors)] = failures(check(*only("protection"), "--json", *PATIENT)).items()
    assert key == ("protection", "server")
    assert "without REMOTE_WRITE did not raise" in errors["server"]


@pytest.mark.soft
def test_a_dropped_immediate_is_found(monkeypatch):
    complete = SoftQp.complete_receive

    def without_immediate(self, wr_id, status, is_write=False, nbytes=0, imm=None):
        complete(self, wr_id, status, is_write, nbytes, None)

    monkeypatch.setattr(SoftQp, "complete_receive", without_immediate)
    found = failures(check(*only("send-immediate", "write-immediate"), "--json", *PATIENT))
    assert set(found) == {("send-immediate", "server"), ("write-immediate", "server")}
    assert all("is None, not 16909060" in errors["client"] for errors in found.values())


@pytest.mark.soft
def test_one_lost_event_is_found_at_the_deadline(monkeypatch):
    raise_event, raised = SoftCq._raise_event, []

    def lose_the_tenth(self):
        raised.append(self)
        if raised.count(self) != 10:
            raise_event(self)

    monkeypatch.setattr(SoftCq, "_raise_event", lose_the_tenth)
    outcome = check(*only("wake-ups", "abort"), "--json", "--timeout", "5")
    assert json.loads(outcome.stdout)["failed"] == ["wake-ups"]
    for errors in failures(outcome).values():
        assert "arms: not done in 5 seconds" in errors["client"]


@pytest.mark.soft
def test_with_no_connection_the_report_still_describes_both_hosts():
    outcome = check("--device", "nonesuch", *only("send"))
    text = " ".join(outcome.stdout.split())
    assert outcome.exit_code == 1
    assert "addresses of soft 127.0.0.1 127.0.0.1" in text
    assert "send not run not run connect failed" in text
    assert text.endswith("FAILED: connect (2 failed, 2 not run)")


@pytest.mark.soft
def test_a_server_that_dies_fails_the_check_under_way(monkeypatch):
    with server("127.0.0.1") as (process, port):

        async def kill(trial):
            process.kill()

        checks = [Check("send", kill) if each.name == "send" else each for each in CHECKS]
        monkeypatch.setattr(runner, "CHECKS", checks)
        outcome = check("127.0.0.1", "--port", port, *only("send", "read"), "--json", *PATIENT)
    assert "hung up or crashed" in failures(outcome)["send", "client"]["client"]
    assert results(outcome)["read", "client"]["status"] == "not run"


@pytest.mark.soft
def test_a_bare_listen_outlasts_a_stranger_and_escapes_the_clients_text(monkeypatch):
    monkeypatch.setattr(facts, "_system", lambda: "Odd\x1b[2J\nPASSED")
    with server() as (process, port):
        with socket.create_connection(("127.0.0.1", port)) as stranger:
            stranger.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert stranger.recv(100) == b""
        assert check("localhost", "--port", port, *only("connect"), *PATIENT).exit_code == 0
        assert "Odd\\x1b[2J\\nPASSED" in process.communicate()[0]


@pytest.mark.soft
def test_versions_that_differ_are_refused(monkeypatch):
    monkeypatch.setattr(facts, "version", lambda name: "99")
    outcome = check()
    assert outcome.exit_code == 1
    assert "install one version on both" in outcome.stderr


@pytest.mark.soft
def test_a_port_that_is_closed_or_taken():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        port = ours.getsockname()[1]
        closed = check("127.0.0.1", "--port", port)
        taken = check("--listen", "127.0.0.1", "--port", port)
    assert (closed.exit_code, taken.exit_code) == (1, 1)
    assert "Run `aiordma check --listen` there" in closed.stderr
    assert "cannot listen on 127.0.0.1" in taken.stderr


@pytest.mark.verbs
def test_large_transfers_shrink_to_the_locked_memory_limit():
    limited = ["prlimit", f"--memlock={8 << 20}", "setpriv", "--bounding-set=-ipc_lock"]
    command = [*limited, *CHECK, *only("large"), "--json", *PATIENT]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert failures(outcome) == {}
    assert json.loads(outcome.stdout)["large_size"] == 2 << 20
