"""Something to put right, and how."""

from dataclasses import dataclass

#: Something that is installed is broken, or does not suit the rest.
ERROR = "error"
#: Something is absent or limited, and boxforge works without it.
NOTE = "note"


@dataclass(frozen=True)
class Problem:
    #: A name for programs, which stays as the wording changes.
    id: str
    severity: str
    text: str
    fix: str


def error_if(condition: object) -> str:
    return ERROR if condition else NOTE


def install_extra(name: str) -> str:
    return f'run `pip install ".[{name}]"` in the boxforge folder'
