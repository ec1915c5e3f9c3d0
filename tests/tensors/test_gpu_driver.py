"""The CUDA declarations against NVIDIA's header, dma-bufs on the verbs driver, and the doctor."""

import ctypes
import mmap
import os
import re
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from fake_cuda import PROTOTYPES
from helpers import ROOT
from model.snippets import on_model

from aiordma._drivers.cuda import library
from aiordma.cli._doctor import doctor

INCLUDE = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"


@pytest.mark.rdma_core
@pytest.mark.skipif(not (INCLUDE / "cuda.h").exists(), reason="needs cuda.h; set CUDA_HOME")
def test_the_declarations_are_those_of_cuda_h(tmp_path):
    def sizes(kinds):
        """Of each argument, and of what it points at; 0 where that is not declared."""
        targets = [getattr(kind, "_type_", None) for kind in kinds]
        targets = [ctypes.sizeof(one) if isinstance(one, type) else 0 for one in targets]
        return list(zip(map(ctypes.sizeof, kinds), targets, strict=True))

    header = subprocess.check_output(["cc", "-E", "-P", INCLUDE / "cuda.h"], text=True)
    checks = [f"CU_{name} == {value}" for name, value in library.Cu.__members__.items()]
    checks.append(f"CUDA_ERROR_NOT_READY == {library.ERROR_NOT_READY}")
    for name, kinds in library.SIGNATURES.items():
        declared = re.search(rf"CUresult {name}\((.*?)\);", header, re.DOTALL)[1].split(",")
        for parameter, (size, target) in zip(declared, sizes(kinds), strict=True):
            kind = re.sub(r"\w+\s*$", "", parameter)
            checks.append(f"sizeof({kind}) == {size}")
            checks += [f"sizeof(*({kind})0) == {target}"] if target else []
        faked = PROTOTYPES[name][0]._argtypes_
        assert list(map(ctypes.sizeof, faked)) == list(map(ctypes.sizeof, kinds))
    lines = [f'_Static_assert({check}, "");' for check in checks]
    (source := tmp_path / "checks.c").write_text("\n".join(["#include <cuda.h>", *lines]))
    subprocess.run(["cc", "-fsyntax-only", f"-I{INCLUDE}", source], check=True)


@pytest.mark.rdma_core
def test_a_dmabuf_on_the_model_nic():
    output = on_model(f"""
        sys.path.insert(0, {str(ROOT / "tests")!r})
        import numpy as np, pytest
        from fake_cuda import FakeCuda
        from aiordma import Access
        from aiordma.testing import connected_pair

        cuda = FakeCuda(cpu_can_read=True)  # the model's DMA is a memmove
        cuda.install(pytest.MonkeyPatch())
        tensor = cuda.tensor(np.zeros(10_000, "u1"), offset={mmap.PAGESIZE + 512})
        access = Access.REMOTE_READ | Access.REMOTE_WRITE
        async with (
            connected_pair() as (a, b),
            a.device.register(tensor, access=access, staging=False) as region,
            b.device.register(theirs := np.arange(10_000).astype("u1"), access=access) as peers,
        ):
            await a.read(region, peers.remote)
            print(region.path, region.remote.addr == tensor.addr, (tensor.get() == theirs).all())
            tensor.fill(7)
            await region.synchronize()
            await b.read(peers, region.remote)
            print(set(theirs.tolist()), cuda.exports.popitem()[1][1] // {mmap.PAGESIZE})
        cuda.close()
    """)
    pages = -(-10_512 // mmap.PAGESIZE)
    assert output.splitlines() == ["dmabuf True True", f"{{7}} {pages}"]


@pytest.mark.soft
@pytest.mark.parametrize(
    ("path", "finding"),
    [
        ("dmabuf", "ok GPU memory soft reaches GPU 1 (0000:4b:00.0) directly, as a dma-buf"),
        ("peermem", "directly, through nvidia_peermem: soft cannot register a dma-buf."),
        ("staged", "dma-buf; the module nvidia_peermem is not loaded. Cure:"),
    ],
)
def test_the_doctor_names_the_path_and_the_reason(cuda, path, finding):
    result = CliRunner().invoke(doctor, ["--device", "soft"])
    assert result.exit_code == 0
    assert finding in " ".join(result.output.split())
    assert not cuda.allocations


@pytest.mark.soft
def test_the_doctor_without_a_gpu(cuda):
    cuda.gpus = 0
    result = CliRunner().invoke(doctor, ["--device", "soft"])
    assert result.exit_code == 0
    assert "cuInit failed (CUDA_ERROR_NO_DEVICE), so only host memory" in result.output
