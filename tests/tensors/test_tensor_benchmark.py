"""The benchmark still runs. Nothing here looks at a timing."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.rdma_core
def test_the_benchmark_runs_and_a_state_dict_is_not_copied(tmp_path):
    saved = tmp_path / "saved.json"
    sizes = ["--rounds", "1", "--pages", "100", "--tensors", "300"]
    only = ["--only", "8k,allocated,50-layers,large", "--json", saved]
    subprocess.run([sys.executable, ROOT / "benchmarks/tensors.py", *sizes, *only], check=True)
    figures = {one["test"]: one["samples"][0] for one in json.loads(saved.read_text())["results"]}
    assert figures["8k"] > 0
    assert figures["allocated"] < 25


@pytest.mark.rdma_core
def test_the_benchmark_of_rails_runs(tmp_path):
    saved = tmp_path / "saved.json"
    options = ["--rounds", "1", "--size", "64MiB", "--only", "slow,plain,push", "--json", saved]
    subprocess.run([sys.executable, ROOT / "benchmarks/rails.py", *options], check=True)
    figures = [one["samples"][0] for one in json.loads(saved.read_text())["results"]]
    assert len(figures) == 2
    assert all(0 < figure <= 100 for figure in figures)
