"""Run each fuzzer, then replay its corpus under the sanitizers: `run.py FOLDER [SECONDS]`.

aiordma must have been built with them, as by `tox -e fuzz`. FOLDER keeps each corpus from run to
run, and any input that failed.
"""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
WITH_ASAN = [sys.executable, HERE.parent / "tests/with_asan.py"]


def run(title, command, **variables):
    """Shows libFuzzer's last line, or after a failure all of its output."""
    result = subprocess.run(
        command,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        sys.exit(f"{result.stdout}\n{title} failed")
    print(f"{title}: {result.stdout.splitlines()[-1]}", flush=True)


def main(folder, seconds="15"):
    fuzzers = [path for path in HERE.glob("*.py") if path.stem not in ("run", "from_source")]
    for fuzzer in sorted(fuzzers):
        corpus = Path(folder, fuzzer.stem)
        corpus.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, fuzzer, corpus, f"-artifact_prefix={corpus}-", "-timeout=60"]
        run(f"fuzzing {fuzzer.stem}", [*command, f"-max_total_time={seconds}"])
        if not any(corpus.iterdir()):
            sys.exit(f"{fuzzer.stem} found no inputs, so it covers nothing")
        run(f"replaying {fuzzer.stem}", [*WITH_ASAN, *command, "-runs=0"], FUZZ_COMPILED="1")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
