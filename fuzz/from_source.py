"""Importing this makes a module's source win over its compiled form, which atheris cannot see."""

import sys
from importlib import machinery

sys.path_hooks.insert(
    0,
    machinery.FileFinder.path_hook(
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    ),
)
sys.path_importer_cache.clear()
