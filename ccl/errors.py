"""The failures that end a command with one line and no traceback."""


class CclError(Exception):
    """The work could not go on, for a reason that the message gives in full."""

    status = 1


class UserError(CclError, ValueError):
    """A mistake in the input. The message names the file, line or flag, and the fix."""

    status = 2


class StoppedError(CclError):
    """A signal asked the job to stop, and it has saved its work. The status is EX_TEMPFAIL: try again."""

    status = 75
