"""A checkpoint engine for verl. Importing this registers it, as `"aiordma"`."""

from ._engine import CheckpointEngine

__all__ = ["CheckpointEngine"]
