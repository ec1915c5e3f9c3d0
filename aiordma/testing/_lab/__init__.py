"""The lab: Soft-RoCE or Soft-iWARP in QEMU guests that see the host's files.

It imports nothing else from aiordma, so it works when the extension is unbuilt or broken.
"""

from ._errors import LabError
from ._options import Options
from ._run import run

__all__ = ["LabError", "Options", "run"]
