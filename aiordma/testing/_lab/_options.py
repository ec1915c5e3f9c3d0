"""What a user can choose about a run."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    hosts: int
    timeout: float | None
    cpus: int
    memory_mib: int
    kernel: Path | None
    writable: tuple[Path, ...]
