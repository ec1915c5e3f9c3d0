"""The extensions; all other metadata is in pyproject.toml."""

import os
from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

# A Python module with a .pxd beside it is compiled with those C types, and runs without them too.
SOURCES = [
    "aiordma/_engine/engine.pyx",
    "aiordma/_drivers/verbs/binding.pyx",
    "aiordma/_drivers/hot_path.pyx",
    "aiordma/_loops/_asyncio.py",
    "aiordma/_pipe/pipe.py",
    "aiordma/_pipe/protocol.py",
    "aiordma/_pipe/receiver.py",
    "aiordma/_pipe/sender.py",
    "aiordma/messages/_sending.py",
    "aiordma/rpc/_caller.py",
    "aiordma/rpc/_framer.py",
    "aiordma/rpc/_codec.py",
    "aiordma/rpc/_counters.py",
    "aiordma/rpc/_dispatcher.py",
]
FLAGS = ["-g1", "-fno-plt", "-fno-semantic-interposition", "-Wno-array-bounds"]
if "-O" not in os.environ.get("CFLAGS", ""):
    FLAGS.append("-O3")

extensions = [
    Extension(
        os.path.splitext(source)[0].replace("/", "."),
        [source],
        include_dirs=["aiordma/_drivers"],
        depends=glob("aiordma/_drivers/*.h"),
        libraries=["dl"],
        extra_compile_args=FLAGS,
    )
    for source in SOURCES
]
directives = {
    "language_level": 3,
    "cdivision": True,
    "auto_pickle": False,
    "annotation_typing": False,
}
setup(
    ext_modules=cythonize(extensions, build_dir="build/cython", compiler_directives=directives),
    options={"build_ext": {"parallel": True}},
)
