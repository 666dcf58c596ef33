"""Which of the model's classes a label's number or name means."""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Mapping

import yaml

from boxforge._util.spelling import closest
from boxforge.errors import InputError
from boxforge.evaluation.text_files import quoted

_SYNONYMS = {
    # Darknet's list of COCO's classes has VOC's words.
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}


class ClassMap:
    """`listed` is the labels' own list of names, by the numbers that they use."""

    def __init__(self, names: Mapping[int, str], count: int, listed: Mapping[int, str]) -> None:
        self.count, self._listed = count, listed
        self._by_name = has_comparable_names(names, listed)
        use_own = self._by_name or not listed or not are_placeholders(names)
        self.names = {
            index: name for index, name in (names if use_own else listed).items() if index < count
        }
        self._spelt: dict[str, list[int]] = {}
        for index, name in self.names.items():
            self._spelt.setdefault(plain(name), []).append(index)

    def of_number(self, number: int) -> int:
        if self._listed and number not in self._listed:
            raise InputError(f"class {number} is not among the labels' {len(self._listed)} names")
        if self._by_name and self._listed[number] != self.names.get(number):
            return self.of_name(self._listed[number])
        if not 0 <= number < self.count:
            raise InputError(f"class {number} is not one of the model's, 0 to {self.count - 1}")
        return number

    def of_name(self, name: str) -> int:
        alike = self._spelt.get(plain(name)) or self._as_trained(name)
        alike = [index for index in alike if self.names[index] == name] or alike
        if len(alike) == 1:
            return alike[0]
        if alike:
            raise InputError(f"the model's classes {alike[0]} and {alike[1]} are both {name!r}")
        if not are_placeholders(self.names):
            close = closest(name, self.names.values())
            some = ", ".join(list(self.names.values())[:20]) + ", ..." * (len(self.names) > 20)
            hint = f"did you mean {close!r}?" if close else f"it has {some}"
            raise InputError(f"the model has no class {quoted(name)}: {hint}")
        if self.count == 1:
            self.names, self._spelt = {0: name}, {plain(name): [0]}
            return 0
        raise InputError(
            f"the model does not name its classes, so {quoted(name)} has no number: "
            "list the names in the model's order, in a classes.txt beside the labels"
        )

    def _as_trained(self, name: str) -> list[int]:
        """A trainer that read `010` or `no` from a data.yaml has named the class 8 or False."""
        misread = name
        with contextlib.suppress(yaml.YAMLError, ValueError):
            if re.fullmatch(r"[\w.:+~-]{1,40}", name):
                misread = str(yaml.safe_load(name))
        is_another = misread != name and misread in self._listed.values()
        return [] if is_another else self._spelt.get(plain(misread), [])

    def of_word(self, word: str) -> int:
        """A name, or else a number."""
        if re.fullmatch(r"[0-9]{1,9}", word) and word not in self._spelt:
            return self.of_number(int(word))
        return self.of_name(word)


def has_comparable_names(names: Mapping[int, str], listed: Mapping[int, str]) -> bool:
    """Whether both sides name their classes. Bare numbers count if the other side has them too."""
    if are_placeholders(names) or are_placeholders(listed):
        return bool(listed) and {*map(plain, listed.values())} <= {*map(plain, names.values())}
    return True


def plain(name: str) -> str:
    """Without what differs between two spellings of one name."""
    bare = re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name).casefold())
    return _SYNONYMS.get(bare, bare)


def are_placeholders(names: Mapping[int, str]) -> bool:
    """No names, or those that exporters make up when they have none."""
    return all(plain(name) in (f"{index}", f"class{index}") for index, name in names.items())
