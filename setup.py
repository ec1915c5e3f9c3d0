"""The extensions; all other metadata is in pyproject.toml."""

from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

MODULES = ["aiordma._drivers.ports", "aiordma._drivers.verbs.binding", "aiordma._engine.engine"]

extensions = [
    Extension(
        name,
        [name.replace(".", "/") + ".pyx"],
        include_dirs=["aiordma/_drivers"],
        depends=glob("aiordma/_drivers/*.h"),
        libraries=["dl"],
        extra_compile_args=[
            "-O3",
            "-g1",
            "-fno-plt",
            "-fno-semantic-interposition",
            "-Wno-array-bounds",
        ],
    )
    for name in MODULES
]
directives = {"language_level": 3, "cdivision": True, "auto_pickle": False}
setup(ext_modules=cythonize(extensions, build_dir="build/cython", compiler_directives=directives))
