"""Which of the model's classes a label's number, name or COCO category means.

COCO's own 80 have ids from 1 to 90, and models number them in several ways.
"""

from __future__ import annotations

import contextlib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping

import yaml

from boxforge._util.spelling import closest
from boxforge.errors import InputError
from boxforge.files.text import quoted

_SYNONYMS = {
    # Darknet's list of COCO's classes has VOC's words.
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
}

_COCO_NAMES = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear,
zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball,
kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup,
fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut,
cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear,
hair drier, toothbrush"""
_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
CATEGORIES = dict(zip(_COCO_IDS, map(str.strip, _COCO_NAMES.split(",")), strict=True))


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
            some = ", ".join(list(self.names.values())[:20])
            if len(self.names) > 20:
                some += ", ..."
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


def coco_names(class_count: int) -> dict[int, str]:
    """What a COCO model of this many classes calls them, or nothing if the count does not tell."""
    if class_count == len(CATEGORIES):
        return dict(enumerate(CATEGORIES.values()))
    first = {90: 1, 91: 0, 92: 0}.get(class_count)
    return {} if first is None else {key - first: name for key, name in CATEGORIES.items()}


def is_coco_list(names: Iterable[str]) -> bool:
    return [*map(plain, names)] == [*map(plain, CATEGORIES.values())]


def map_categories(
    categories: Mapping[int, str],
    used: Collection[int],
    class_names: Mapping[int, str],
    class_count: int,
    listed_names: Callable[[], Mapping[int, str]],
) -> tuple[dict[int, int], dict[int, str], str]:
    """The class of each used category, the classes' names, and the rule in words.

    `listed_names` reads a class list beside the file, which can name a nameless model's classes.
    """
    rule = "by name"
    if are_placeholders(class_names) and not has_comparable_names(class_names, categories):
        if len(listed := listed_names()) == class_count:
            class_names = listed
        elif coco_names(class_count) and _are_from_coco(categories, used):
            class_names, rule = coco_names(class_count), f"as COCO's in a model of {class_count}"
    if has_comparable_names(class_names, categories):
        classes = ClassMap(class_names, class_count, {})
        return {key: classes.of_name(categories[key]) for key in used}, classes.names, rule
    class_of, rule = _without_names(sorted(categories), used, class_count)
    names = {index: categories[key] for key, index in class_of.items()}
    return class_of, names if are_placeholders(class_names) else dict(class_names), rule


def _are_from_coco(categories: Mapping[int, str], used: Collection[int]) -> bool:
    """Also where the file lists only some of them, or the eleven that COCO never labelled too."""
    shared = categories.keys() & CATEGORIES.keys()
    same = all(plain(categories[key]) == plain(CATEGORIES[key]) for key in shared)
    return same and shared >= set(used)


def _without_names(ids: list[int], used: Collection[int], count: int) -> tuple[dict[int, int], str]:
    if len(ids) == count + 1 and ids[0] not in used:
        ids = ids[1:]  # A background, or the parent category that Roboflow adds.
    if ids == list(range(1, count)):
        return {key: key for key in ids}, "by id, with 0 as the background"
    is_unbroken = ids in (list(range(len(ids))), list(range(1, len(ids) + 1)))
    if len(ids) == count or (len(ids) < count and is_unbroken):
        return {key: index for index, key in enumerate(ids)}, "in the order of their ids"
    raise InputError(
        f"its {len(ids)} categories cannot be matched to the model's {count} classes without "
        "names on both sides: list the model's in a classes.txt beside it"
    )
