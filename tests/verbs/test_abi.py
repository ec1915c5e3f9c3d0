"""abi.h, the symbol table and the enums, against rdma-core's own headers and libraries."""

import re
import subprocess

import pytest
from helpers import ROOT

from aiordma import Access, GidType, Status
from aiordma._drivers.interface import AsyncEvent, CmEventType

# Compiling is slow in the lab and needs no device, so this runs where the lab is started from.
pytestmark = pytest.mark.rdma_core

DRIVERS = ROOT / "aiordma/_drivers"
LIBRARIES = (DRIVERS / "verbs/libraries.pxi").read_text()
REAL = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n"
OURS = f'#include "{DRIVERS}/abi.h"\n'
# Ours has room for fields that later releases add.
MAY_BE_LARGER = "sizeof(struct ibv_port_attr)"


def declarations():
    text = (DRIVERS / "abi.pxd").read_text().split('"abi.h"')[1]
    constants = re.findall(r"^ {8}([A-Z_]+)$", text, re.MULTILINE)
    types = {}
    for kind, name, body in re.findall(r"^ {4}(struct|union) (\w+):\n((?: {8}.*\n)+)", text, re.M):
        fields = [
            re.match(r"(.*?) \(?\*?(\w+)(\[|\)|$)", line.strip()) for line in body.splitlines()
        ]
        types[name] = kind, [(field[1], field[2]) for field in fields]
    return constants, types


def expressions():
    constants, types = declarations()

    def paths(name):
        for field_type, field in types[name][1]:
            yield field
            if field_type in types:
                yield from (f"{field}.{rest}" for rest in paths(field_type))

    found = list(constants)
    for name, (kind, _) in types.items():
        if name.startswith(("ibv_", "rdma_")) and not name.endswith("_target"):
            found += [f"sizeof({kind} {name})", f"_Alignof({kind} {name})"]
            for path in paths(name):
                found += [
                    f"offsetof({kind} {name}, {path})",
                    f"sizeof((({kind} {name}*)0)->{path})",
                ]
    return found


def evaluate(header, terms, folder):
    lines = "".join(f'printf("%ld\\n", (long)({term}));\n' for term in terms)
    source = f"{header}#include <stdio.h>\nint main(void) {{\n{lines}}}\n"
    subprocess.run(["cc", "-xc", "-", "-o", folder / "probe"], input=source, text=True, check=True)
    values = map(int, subprocess.check_output([folder / "probe"]).split())
    return dict(zip(terms, values, strict=True))


def test_every_size_offset_and_constant(tmp_path):
    terms = expressions()
    assert len(terms) > 400
    real, ours = evaluate(REAL, terms, tmp_path), evaluate(OURS, terms, tmp_path)
    assert ours.pop(MAY_BE_LARGER) >= real.pop(MAY_BE_LARGER)
    assert ours == real


def test_the_python_enums(tmp_path):
    prefixes = {
        Access: "IBV_ACCESS_",
        GidType: "IBV_GID_TYPE_",
        Status: "IBV_WC_",
        AsyncEvent: "IBV_EVENT_",
        CmEventType: "RDMA_CM_EVENT_",
    }
    ours = {prefix + item.name: item.value for enum, prefix in prefixes.items() for item in enum}
    assert evaluate(REAL, list(ours), tmp_path) == ours


def test_each_symbol_is_asked_for_in_its_current_version():
    current = set()
    for name in ("libibverbs.so", "librdmacm.so"):
        path = subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        symbols = subprocess.check_output(["nm", "-D", path], text=True)
        current |= set(re.findall(r"(\w+)@@(\S+)", symbols))
    ours = set(re.findall(r'bind\(library, &\S+, "(\w+)", "(\S+)"\)', LIBRARIES))
    assert len(ours) == LIBRARIES.count("bind(library, &")
    assert ours <= current
