"""The errors that a user can act on, each with the command line's exit status."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator

#: What code may raise as it walks through parsed data of the wrong shape, size or depth.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_LONGEST_REASON = 4000
_NOISE = (
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    # A C++ file and line, with the function that onnxruntime or TensorRT may add.
    r"(?<!\S)[\w/.-]{1,200}\.(?:cc|cpp|cu|h):\d+:? (?:"
    r"(?:(?:[\w:*&<>,]{1,99} ){0,6}[*&]?onnxruntime::[\w:<>~, ]{1,200}"
    r"\((?:[^()]|\([^()]*\)){0,999}\)(?: const)?(?: \[with [^\]]{1,999}\])? )"
    r"|In function \w+: )?",
)


class BoxforgeError(Exception):
    """A step or a check failed."""

    exit_status = 1


class InputError(BoxforgeError, ValueError):
    """A file or an argument cannot be used."""

    exit_status = 2


class MissingCapabilityError(BoxforgeError):
    """The machine lacks something that was asked for."""

    exit_status = 3


class NoSpaceError(OSError):
    """A disk is full. It is no BoxforgeError, so that no job records it as a result and goes on."""

    exit_status = 3
    _NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}. Make room, and run it again"

    @classmethod
    @contextlib.contextmanager
    def naming(cls, place: object) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A name within a scratch folder would mean nothing to the user.
            is_named = isinstance(error, cls) and "/.boxforge-" not in error.filename
            if error.errno in cls._NUMBERS and not is_named:
                raise cls(error.errno, os.strerror(error.errno), str(place)) from None
            raise

    @classmethod
    def raise_if_told(cls, message: str, place: str) -> None:
        """For what another process printed."""
        for number in cls._NUMBERS:
            if os.strerror(number) in message:
                raise cls(number, os.strerror(number), place)


def reason_of(error: BaseException | str) -> str:
    """Another library's error on one line: all that it says, but for where in its source."""
    text = " ".join(str(error).split())
    for noise in _NOISE:
        text = re.sub(noise, "", text)
    if len(text) > _LONGEST_REASON:  # It quotes a file. What is wrong comes first or last.
        start, end = text[: _LONGEST_REASON // 2], text[-_LONGEST_REASON // 2 :]
        text = f"{start} [{len(text) - _LONGEST_REASON:,} more characters] {end}"
    return text.rstrip(": ") or type(error).__name__


#: How a file starts that Git LFS has not fetched.
LFS_POINTER = b"version https://git-lfs"
