"""When the locked-memory limit binds, judged from a made-up /proc."""

import resource

import pytest

from aiordma._drivers.verbs import host


@pytest.mark.parametrize(
    ("capabilities", "uid_map", "limit"),
    [
        ("0000000000004000", "0 0 4294967295", None),
        ("000001ffffffbfff", "0 0 4294967295", 65536),
        ("000001ffffffffff", "0 1000 1", 65536),  # a rootless container's do not count
    ],
)
def test_only_cap_ipc_lock_in_the_first_user_namespace_lifts_it(
    capabilities, uid_map, limit, tmp_path, monkeypatch
):
    (tmp_path / "status").write_text(f"CapPrm:\t000001ffffffffff\nCapEff:\t{capabilities}\n")
    (tmp_path / "uid_map").write_text(uid_map)
    monkeypatch.setattr(host, "Path", lambda path: tmp_path / path.removeprefix("/proc/self/"))
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert host.locked_memory_limit() == limit
