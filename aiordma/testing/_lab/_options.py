"""What a user can choose about a run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Options:
    device: Literal["rxe", "siw"]
    hosts: int
    timeout: float | None
    cpus: int
    memory_mib: int
    kernel: Path | None
    writable: tuple[Path, ...]

    @property
    def device_name(self) -> str:
        return f"{self.device}0"
