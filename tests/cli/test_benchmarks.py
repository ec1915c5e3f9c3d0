"""The benchmarks still run, and the soak still notices. Nothing here looks at a timing."""

import asyncio
import importlib
import json
import subprocess
import sys
from collections import Counter

import pytest
from helpers import ROOT

import aiordma

BRIEF = ["--rounds", "1", "--seconds", "0.002"]


def run(script, *words):
    command = [sys.executable, ROOT / "benchmarks" / script, *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def measured(tmp_path, script, *words):
    text = run(script, *BRIEF, "--json", tmp_path / "saved.json", *words)
    assert "not run" not in text
    results = json.loads((tmp_path / "saved.json").read_text())["results"]
    return {(result["test"], result["contender"]): result["samples"][0] for result in results}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.rdma_core
def test_null(tmp_path):
    figures = measured(tmp_path, "null.py")
    assert figures["doorbells", "write-1-task"] == 1
    assert 0 < figures["doorbells", "write_many-pages"] < 0.1


@pytest.mark.rdma_core
def test_calls(tmp_path):
    assert {("call", "plain"), ("call", "counted")} <= set(measured(tmp_path, "calls.py"))


@pytest.mark.rdma_core
def test_datagram_peers(tmp_path):
    words = "--peers", "2", "5", "--address-handles", "3", "--only", "soft-5,model-2"
    figures = measured(tmp_path, "datagram_peers.py", *words)
    assert (figures["handles", "soft-5"], figures["handles", "model-2"]) == (3, 2)


@pytest.mark.soft
def test_soft(tmp_path):
    assert set(measured(tmp_path, "soft.py")) == {("round-trip", "qp"), ("round-trip", "tcp")}


@pytest.mark.soft
def test_scale(tmp_path):
    figures = measured(tmp_path, "scale.py", "--connections", "2", "5", "--only", "5")
    assert figures["fds", "5"] == 1  # a soft connection is a socket


@pytest.mark.rdma_core
def test_scale_on_the_model(tmp_path):
    figures = measured(tmp_path, "scale.py", "--model", "--connections", "2", "70", "--only", "70")
    assert 8 < figures["pinned-each", "70"] < 96  # an own ring would be 192


@pytest.mark.verbs
def test_roce(tmp_path):
    assert (
        len(measured(tmp_path, "roce.py", "--only", "round-trip,qp-sleeping,ibv_rc_pingpong-e"))
        == 2
    )


@pytest.mark.soft
def test_a_short_soak(tmp_path):
    run("soak.py", "--operations", "1", "--seed", "1", "--json", tmp_path / "saved.json")
    saved = json.loads((tmp_path / "saved.json").read_text())
    kinds = {"sends", "batched reads", "atomics", "messages", "calls", "items", "stream writes"}
    assert kinds <= set(saved["operations"])
    assert saved["events"]["cancellations"]


@pytest.mark.soft
def test_the_soak_notices_wrong_data(load, monkeypatch):
    traffic = load("harness.traffic")
    recv = aiordma.QP.recv

    async def garbled(qp):
        data = await recv(qp)
        return data and data + b"!"

    monkeypatch.setattr(aiordma.QP, "recv", garbled)
    monkeypatch.setattr(traffic, "BREAK_ODDS", 0)
    with pytest.raises(ExceptionGroup) as caught:
        asyncio.run(traffic.Session("soft", "seed", Counter(), Counter()).qp())
    assert caught.group_contains(traffic.SoakError, match="sends came changed")


@pytest.mark.soft
def test_the_soak_notices_growth_but_not_a_warm_up(load):
    soak = load("harness.usage")
    flat = soak.Sample(*[0] * len(soak.Sample._fields))._replace(seconds=60)
    soak.check_growth([flat._replace(fds=min(number, 2)) for number in range(8)])
    with pytest.raises(load("harness.traffic").SoakError, match="fds grew from 3 to 6"):
        soak.check_growth([flat._replace(fds=number) for number in range(8)])


@pytest.mark.soft
def test_targets_compare_medians(load, capsys):
    report = load("harness.report")
    ours, theirs, absent = (report.Row("t", name) for name in ("ours", "theirs", "absent"))
    targets = [
        report.Target(ours, 0.5, theirs),
        report.Target(theirs, 5, ours, at_least=True),
        report.Target(ours, 1, absent),
    ]
    samples = {ours: [1, 2, 90], theirs: [8, 8, 8]}
    results = report.Report("", {"t": report.Test("")}, [ours, theirs, absent], targets, samples)
    with pytest.raises(SystemExit):
        results.finish(report.make_parser("", rounds=1, seconds=1).parse_args([]))
    lines = capsys.readouterr().out.splitlines()[-3:]
    verdicts = [[cell.strip() for cell in line.split("|")[3:5]] for line in lines]
    assert verdicts == [["0.25", "met"], ["4", "**missed**"], ["not run", ""]]


@pytest.mark.rdma_core
def test_sizes(tmp_path):
    names = "messages", "sockets", "streams", "tcp", "rpc", "tcp-calls"
    figures = measured(tmp_path, "sizes.py", "--sizes", "5,300k", "--only", ",".join(names))
    assert set(figures) == {(size, name) for size in ("5", "300k") for name in names}


@pytest.mark.rdma_core
def test_link(tmp_path):
    figures = measured(tmp_path, "link.py", "--sizes", "1MiB")
    assert 0 < figures["1MiB share", "registered"] <= 100


@pytest.mark.rdma_core
def test_fairness(tmp_path):
    assert measured(tmp_path, "fairness.py", "--only", "alone,32x256KiB")["bulk", "32x256KiB"] > 0


@pytest.mark.rdma_core
def test_a_send_queue_wraps():
    assert "send queue: 1," in run("wrap.py", "--operations", "2200000")


@pytest.mark.rdma_core
def test_threshold(tmp_path):
    assert set(measured(tmp_path, "threshold.py", "--sizes", "1MiB")) == {
        ("1MiB", "copy"),
        ("1MiB", "read"),
    }


@pytest.mark.rdma_core
def test_blocking(tmp_path):
    assert len(measured(tmp_path, "blocking.py")) == 2


@pytest.mark.rdma_core
def test_stalls(tmp_path):
    assert ("worst", "allocations") in measured(tmp_path, "stalls.py", "--only", "allocations")
