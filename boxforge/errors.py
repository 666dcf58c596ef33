"""The errors that a user can act on, each with the command line's exit status."""


class BoxforgeError(Exception):
    """A step or a check failed."""

    exit_status = 1


class InputError(BoxforgeError, ValueError):
    """A file or an argument cannot be used."""

    exit_status = 2


class MissingCapabilityError(BoxforgeError):
    """The machine lacks something that was asked for."""

    exit_status = 3


def first_line(error: BaseException) -> str:
    """The part of another library's error that is worth showing."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0].rsplit(" : ", 1)[-1][:300]
