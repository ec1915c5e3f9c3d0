"""How the lab fails. The exit statuses are those of timeout(1)."""


class LabError(Exception):
    """The lab could not run the command to its end."""

    status = 125


class TimeLimitError(LabError):
    """The run took longer than it was allowed."""

    status = 124
