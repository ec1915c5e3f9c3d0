"""What a check reports."""

import enum
from typing import NamedTuple


class Verdict(enum.Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


class Finding(NamedTuple):
    verdict: Verdict
    check: str
    detail: str
    cure: str = ""
