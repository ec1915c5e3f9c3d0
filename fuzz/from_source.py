"""Importing this makes a module's source win over its compiled form, which atheris cannot see.

With FUZZ_COMPILED set it does nothing, so that a corpus can be replayed on the compiled modules.
"""

import os
import sys
from importlib import machinery

if not os.environ.get("FUZZ_COMPILED"):
    sys.path_hooks.insert(
        0,
        machinery.FileFinder.path_hook(
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        ),
    )
    sys.path_importer_cache.clear()
