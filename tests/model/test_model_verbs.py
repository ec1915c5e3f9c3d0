"""The model NIC behaves as verbs do, and as each personality's NIC does. The cases are in C."""

import os
import subprocess
import sys
from errno import ECONNREFUSED, EINVAL
from pathlib import Path

import pytest
from model.snippets import launch

pytestmark = pytest.mark.rdma_core


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    program = tmp_path_factory.mktemp("model") / "verbs_cases"
    folder = launch(
        sys.executable, "-c", "import model_nic; print(model_nic.launch.build())"
    ).stdout
    source, library = Path(__file__).with_name("verbs_cases.c"), f"{folder.strip()}/libibverbs.so.1"
    flags = ["-Wall", "-rdynamic", "-pthread", *os.environ.get("MODEL_CFLAGS", "").split()]
    subprocess.run(["cc", *flags, "-o", program, source, library], check=True)

    def run(name, **settings):
        done = launch("timeout", "20", program, name, **settings)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.strip()

    return run


@pytest.mark.parametrize("gbps", [0, 100])
@pytest.mark.parametrize(
    "name",
    [
        "a_send_waits_for_a_receive",
        "a_range_past_the_region_fails_both_ends",
        "a_key_dies_with_its_region",
        "retries_run_out_and_wake_a_sleeper",
        "a_slot_is_free_once_polled",
        "an_srq_has_a_limit_and_is_not_flushed",
        "ip_versions_share_a_port_only_when_asked",
        "destroying_an_id_drops_events_and_waits_for_acks",
        "destroying_a_listener_rejects_unseen_requests",
        "destroying_a_cq_waits_for_acks",
        "a_connect_hangs_and_so_does_giving_it_up",
        "threads_connect_and_send_at_once",
    ],
)
def test_rules(case, name, gbps):
    case(name, gbps=gbps)


@pytest.mark.parametrize(
    ("name", "settings", "printed"),
    [
        ("empty_requests", {}, "read 0, receive 0"),
        ("empty_requests", {"personality": "irdma-iwarp"}, "read 5, receive 0"),
        ("empty_requests", {"personality": "siw"}, f"read 3, receive {-EINVAL}"),
        ("rejection", {}, "request 56, rejection 148, status 28"),
        ("rejection", {"transport": "iwarp"}, f"request 2, rejection 3, status {-ECONNREFUSED}"),
        ("disconnection", {}, "left alone"),
        ("disconnection", {"transport": "iwarp"}, "flushed"),
        ("path_without_grh", {"transport": "infiniband"}, "flags 0, errno 0"),
        (
            "path_without_grh",
            {"transport": "infiniband", "grh_required": True},
            f"flags 1, errno {EINVAL}",
        ),
        ("gids", {"neighbour_gids": 1}, "fe80::200:0:0:1 ::ffff:240.47.0.1 ::ffff:127.47.0.1"),
        ("gids", {"routable_gid": False}, "fe80::200:0:0:1"),
        ("probes", {}, "EBADF, fork 2, srq 65536, sge 30/30"),
        (
            "probes",
            {"personality": "cxgb4", "fork_status": 0, "max_srq": 0},
            "EOPNOTSUPP, fork 0, srq 0, sge 4/1",
        ),
    ],
)
def test_personalities(case, name, settings, printed):
    assert case(name, **settings) == printed


def test_the_timed_model_is_never_faster_than_it_states():
    """Whether it is also no slower depends on the machine's load, so that is left to a person."""
    table = launch("check_link", gbps=400, copy_limit=8192).stdout
    verdicts = [row.split("|")[-2].strip() for row in table.splitlines()[2:]]
    assert len(verdicts) == 7
    assert "too fast" not in verdicts


def test_a_mistyped_setting_is_an_error():
    done = launch("check_link", max_sges=4)
    assert done.returncode == 2
    assert "MODEL_NIC_MAX_SGES=4: there is no such setting" in done.stderr
