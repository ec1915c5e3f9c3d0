"""What the lab says when it cannot start. Nothing here boots a guest."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from aiordma.cli import main
from aiordma.testing._lab import LabError, Options, _host, _kernel, run

pytestmark = pytest.mark.soft


def options(*writable: Path) -> Options:
    return Options(
        device="rxe", hosts=1, timeout=1, cpus=1, memory_mib=256, kernel=None, writable=writable
    )


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A directory that holds the only programs the lab can find."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setattr(_host, "search_path", lambda: str(directory))
    return directory


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "Missing argument 'COMMAND...'"),
        (["--hosts", "3", "true"], "'--hosts'"),
        (["--device", "mlx5", "true"], "'rxe', 'siw'"),
        (["--cpus", "0", "true"], "'--cpus'"),
        (["--timeout", "-1", "true"], "'--timeout'"),
        (["--memory", "plenty", "true"], "such as 512M or 2G"),
        (["--memory", "64M", "true"], "at least 256M"),
        (["--memory", "0.1 GiB", "true"], "at least 256M"),
        (["--kernel", "/no/such/vmlinuz", "true"], "does not exist"),
        (["--writable", __file__, "true"], "is a file"),
    ],
)
def test_bad_arguments_are_usage_errors(arguments, complaint):
    result = CliRunner().invoke(main, ["lab", *arguments])
    assert result.exit_code == 2
    assert complaint in result.stderr


def test_every_missing_package_is_in_one_install_command(programs):
    for present in ("modprobe", "setpriv"):
        (programs / present).touch(0o755)
    with pytest.raises(LabError, match=r"apt-get install qemu-system-x86 busybox-static iproute2$"):
        run(["true"], options())


def test_a_dynamic_busybox_is_refused(programs):
    for name in (_host.QEMU, "busybox", "modprobe", "rdma", "setpriv"):
        (programs / name).symlink_to(shutil.which("true"))
    (programs / "ldd").symlink_to(shutil.which("ldd"))
    with pytest.raises(LabError, match=r"not a static build.*apt-get install busybox-static"):
        run(["true"], options())


@pytest.mark.parametrize(
    ("directory", "complaint"), [("/dev/shm", "its own /dev"), ("/", "cannot be --writable")]
)
def test_a_directory_that_cannot_be_shared_is_refused(directory, complaint):
    with pytest.raises(LabError, match=complaint):
        run(["true"], options(Path(directory)))


def test_a_kernel_without_modules_says_where_they_belong(tmp_path):
    with pytest.raises(LabError, match="ROOT/lib/modules/RELEASE"):
        _kernel.choose(tmp_path / "boot/vmlinuz-6.12.0")


def test_a_kernel_without_an_index_says_how_to_make_one(tmp_path):
    (tmp_path / "lib/modules/6.12.0").mkdir(parents=True)
    with pytest.raises(LabError, match=f"depmod -b {tmp_path} 6.12.0"):
        _kernel.choose(tmp_path / "boot/vmlinuz-6.12.0")


def test_a_failed_download_of_the_newest_kernel_leaves_nothing_cached(programs, tmp_path):
    scripts = {
        "apt-cache": "echo linux-image-6.1.0-60-amd64; echo linux-image-6.12.9+deb12-amd64; "
        "echo linux-image-6.12.100+deb12-amd64; echo linux-image-6.12.10+deb12-amd64",
        "apt-get": 'echo half >kernel.deb; echo "cannot fetch $2" >&2; exit 100',
    }
    for name, body in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    cache = tmp_path / "cache"
    cache.mkdir()
    with pytest.raises(LabError, match=r"cannot fetch linux-image-6\.12\.100.*\n.*--kernel"):
        _kernel._fetch(cache)
    assert not list(cache.iterdir())
