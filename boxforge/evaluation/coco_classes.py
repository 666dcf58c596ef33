"""From a COCO file's categories to a model's classes.

COCO's own 80 have ids from 1 to 90, and models number them in several ways.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from boxforge.errors import InputError
from boxforge.evaluation.classes import ClassMap, are_placeholders, has_comparable_names, plain

_NAMES = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear,
zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball,
kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup,
fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut,
cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard,
cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear,
hair drier, toothbrush"""
_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
CATEGORIES = dict(zip(_IDS, map(str.strip, _NAMES.split(",")), strict=True))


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
