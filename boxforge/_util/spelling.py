"""What a user probably meant by a misspelt key, choice or keyword."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, TypeVar

from boxforge.errors import InputError

#: Comparing takes quadratic time, and nobody types more by hand.
_LONGEST_WORD = 200
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class KeywordError(InputError, TypeError):
    """Also what Python itself raises for a keyword that a function lacks."""


def closest(word: Any, known: Iterable[str]) -> str | None:
    """Whatever the case of either."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word)[:_LONGEST_WORD].lower(), by_lower, n=1)
    return by_lower[close[0]] if close else None


def suggestion(word: Any, known: Collection[str]) -> str:
    close = closest(word, known)
    return f"did you mean {close!r}?" if close else f"choose from {', '.join(known)}"


def hint(word: Any, known: Iterable[str]) -> str:
    """The end of a message that already lists the choices. It is empty if none is close."""
    close = closest(word, known)
    return f": did you mean {close!r}?" if close else ""


def checks_keywords(
    *others: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """`others` are the keywords that the function takes through `**`."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        spec = inspect.getfullargspec(inspect.unwrap(function))
        own = spec.args + spec.kwonlyargs
        known = dict.fromkeys(name for name in (*own, *others) if name != "self")
        title = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            for name in keywords:
                if name not in known:
                    raise KeywordError(
                        f"{title}() has no keyword {name!r}: {suggestion(name, known)}"
                    )
            return function(*arguments, **keywords)

        return checked

    return decorate
