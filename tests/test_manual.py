"""The manual's programs. Each Python block must print the text block that follows it."""

import re
import subprocess

import pytest
from helpers import PYTHON, ROOT

PYTHON_BLOCK = re.compile(r"```python\n(.*?)```\s+(?:```text\n(.*?)```)?", re.DOTALL)
RUN_EACH = "import sys\nfor code in sys.argv[1:]: exec(code, {'__name__': '__main__'})"

ON_ANY_DEVICE = ["README.md", "docs/tutorial.md"]
WITH_A_TEST_OF_THEIR_OWN = ["docs/dask.md", "docs/pyverbs.md", "docs/ray.md", "docs/testing.md"]
ON_THE_SOFT_DEVICE = [
    name
    for path in sorted(ROOT.glob("docs/*.md"))
    if "```python" in path.read_text()
    and (name := f"docs/{path.name}") not in ON_ANY_DEVICE + WITH_A_TEST_OF_THEIR_OWN
]


def blocks_of(page):
    """Each Python block, with its output if it has one."""
    return PYTHON_BLOCK.findall((ROOT / page).read_text())


def run(*arguments, **options):
    return subprocess.check_output([*PYTHON, *arguments], text=True, **options)


@pytest.mark.parametrize(
    "page",
    ON_ANY_DEVICE + [pytest.param(page, marks=pytest.mark.soft) for page in ON_THE_SOFT_DEVICE],
)
def test_each_program_prints_what_it_says(page):
    blocks = blocks_of(page)
    codes, outputs = zip(*blocks, strict=True)
    assert all(outputs), "a Python block must be a whole program, with its output"
    assert run("-Werror", "-c", RUN_EACH, *codes) == "".join(outputs)


@pytest.mark.dask
@pytest.mark.soft
def test_the_dask_page(tmp_path):
    [(code, output)] = blocks_of("docs/dask.md")
    (program := tmp_path / "program.py").write_text(code)  # the workers import it
    assert run(program) == output


@pytest.mark.pyverbs
def test_the_pyverbs_page():
    [(code, output)] = blocks_of("docs/pyverbs.md")
    find_examples = f"import sys; sys.path.append({str(ROOT / 'examples')!r})\n"
    assert run("-c", find_examples + code) == output


@pytest.mark.soft
def test_the_testing_page(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "".join(code for code, _ in blocks_of("docs/testing.md"))
    )
    assert "4 passed" in run("-m", "pytest", "-q", cwd=tmp_path)
