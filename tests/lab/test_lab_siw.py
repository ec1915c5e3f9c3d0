"""How the lab gets its siw module. Nothing here boots a guest or downloads anything."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aiordma.testing._lab import LabError, _host, _siw
from aiordma.testing._lab._kernel import Kernel

pytestmark = pytest.mark.soft

HEADERS = (
    "Depends: linux-headers-6.1.0-9-common (= 6.1.27-1), linux-kbuild-6.1 (>= 6.1.27-1), "
    "linux-compiler-gcc-12-x86"
)
# As a kernel without siw answers.
MODPROBE = 'case "$*" in *siw) exit 1;; *) echo insmod /ib_core.ko;; esac'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return _host.cache_directory()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make shell scripts the only programs that the lab can find."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setattr(_host, "search_path", lambda: str(directory))

    def install(scripts):
        for name, body in scripts.items():
            (directory / name).write_text(f"#!/bin/sh\n{body}\n")
            (directory / name).chmod(0o755)

    install({"modprobe": MODPROBE, "apt-cache": f"echo '{HEADERS}'"})
    return install


@pytest.fixture
def kernel(tmp_path, cache, install):
    image = tmp_path / "vmlinuz-6.1.0-9-amd64"
    image.write_bytes(b"\0006.1.0-9-amd64 #1 SMP PREEMPT_DYNAMIC Debian 6.1.27-1 (2023-05-08)\0")
    return Kernel(image)


def test_a_kernel_with_its_own_siw_needs_no_build(kernel, install):
    install({"modprobe": "echo insmod /ib_core.ko; echo insmod /siw.ko.zst"})
    assert [path.name for path in _siw.module_files(kernel)] == ["ib_core.ko", "siw.ko.zst"]


def test_a_kernel_that_is_not_debians_is_refused(kernel):
    kernel.image.write_bytes(b"6.1.0 (me@home) #1 SMP Mon May 8 2023")
    with pytest.raises(LabError, match=r"only for Debian's kernels.*CONFIG_RDMA_SIW"):
        _siw.module_files(kernel)


def test_missing_build_tools_are_named_before_any_download(kernel, install):
    install({"tar": "", "strip": ""})
    with pytest.raises(LabError, match=r"apt-get install make xz-utils gcc-12$"):
        _siw.module_files(kernel)


def test_the_exact_version_is_asked_for_and_a_failure_caches_nothing(kernel, install, cache):
    install(dict.fromkeys(["make", "tar", "xz", "strip", "gcc-12"], ""))
    install({"apt-get": 'echo half >source.deb; echo "no $*" >&2; exit 100'})
    with pytest.raises(LabError, match="apt-get update") as caught:
        _siw.module_files(kernel)
    for package in ("headers-6.1.0-9-amd64", "headers-6.1.0-9-common", "kbuild-6.1", "source-6.1"):
        assert f" linux-{package}=6.1.27-1" in str(caught.value)
    assert [path.name for path in cache.iterdir()] == ["siw.lock"]


def test_labs_that_start_together_share_one_build(kernel, monkeypatch):
    builds = []
    arrived = threading.Semaphore(0)
    lock = _host.lock

    def announce_and_lock(path):
        arrived.release()
        return lock(path)

    def build(release, version, module):
        builds.append(version)
        # The other lab comes while this one is building.
        assert arrived.acquire(timeout=10)
        assert arrived.acquire(timeout=10)
        module.parent.mkdir()
        module.touch()

    monkeypatch.setattr(_host, "lock", announce_and_lock)
    monkeypatch.setattr(_siw, "_build", build)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(_siw.module_files, [kernel, kernel])
    assert builds == ["6.1.27-1"]
    assert first == second
    assert first[-1].name == "siw.ko"


def test_the_patch_watches_the_socket_before_accept_replies(tmp_path):
    send = "\trv = siw_send_mpareqrep(cep);\n"
    source = tmp_path / "siw_cm.c"
    source.write_text(f"\nint siw_connect(void)\n{send}\nint siw_accept(void)\n{send}{send}")
    _siw._patch(source)
    connect, accept = source.read_text().split("int siw_accept(void)\n")
    assert "assoc" not in connect
    assert accept == f"\tif (!wait_for_peer_rts)\n\t\tsiw_qp_socket_assoc(cep, qp);\n{send}{send}"
