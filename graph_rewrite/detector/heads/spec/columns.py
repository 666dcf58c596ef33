"""A spec for a model that decodes its boxes: it only names the columns of its outputs."""

from __future__ import annotations

import itertools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from boxforge._util.validators import check_choice, check_keys
from boxforge.errors import InputError
from boxforge.graph_rewrite.detector import table as forms
from boxforge.graph_rewrite.detector.heads.spec.spec import FORMAT, HeadSpec, check_format
from boxforge.graph_rewrite.detector.table import Columns
from boxforge.preprocessing import Preprocessing

_BOX_NAMES = (*forms.CORNER_FORM, *forms.ROTATED_FORM, "degrees")
_NAMES = (*_BOX_NAMES, "objectness", "class", "background", "extra", "ignore")


@dataclass(frozen=True)
class ColumnSpec:
    #: A name for each column. "class*80" stands for 80 of them, and "class*" for all that are left.
    columns: tuple[str, ...]
    preprocessing: Preprocessing | None = None

    @classmethod
    def from_dict(cls, table: Any) -> ColumnSpec:
        check_format(table)
        check_keys("a spec with columns", table, ("format", "columns", "preprocessing"))
        entries, preprocessing = table["columns"], table.get("preprocessing")
        if not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
            raise InputError(f"columns must be a list of names, not {entries!r}")
        for entry in entries:
            _parsed(entry)
        return cls(tuple(entries), preprocessing and Preprocessing.from_dict(preprocessing))

    @classmethod
    def of(cls, columns: Columns, width: int) -> ColumnSpec:
        names = dict(zip(columns.box, columns.form, strict=True))
        if columns.radians_per_unit != 1:
            names[columns.box[4]] = "degrees"
        first = columns.score_columns[0] - columns.labels[0]
        for label, column in enumerate(columns.classes):
            names[first + label if column is None else column] = (
                "background" if column is None else "class"
            )
        names |= dict.fromkeys(columns.extras, "extra")
        if columns.objectness is not None:
            names[columns.objectness] = "objectness"
        runs = itertools.groupby(names.get(column, "ignore") for column in range(width))
        counted = [(name, len(list(run))) for name, run in runs]
        return cls(tuple(f"{name}*{count}" if count > 1 else name for name, count in counted))

    def to_dict(self) -> dict[str, Any]:
        table: dict[str, Any] = {"format": FORMAT, "columns": list(self.columns)}
        return table | (
            {"preprocessing": self.preprocessing.to_dict()} if self.preprocessing else {}
        )

    def describe(self) -> str:
        return f"columns = {json.dumps(self.columns)}"

    def applied(self, width: int) -> Columns:
        entries = list(map(_parsed, self.columns))
        left = width - sum(count for _, count in entries)
        open_ended = sum(not count for _, count in entries)
        if open_ended > 1 or (left < 1 if open_ended else left):
            raise InputError(f"{self.describe()} does not add up to the model's {width} columns")
        names = [name for name, count in entries for _ in range(count or left)]

        def places(*wanted: str) -> tuple[int, ...]:
            return tuple(index for index, name in enumerate(names) if name in wanted)

        given = [names[column].replace("degrees", "angle") for column in places(*_BOX_NAMES)]
        choices = (*forms.UPRIGHT_FORMS, forms.ROTATED_FORM)
        form = next((choice for choice in choices if sorted(choice) == sorted(given)), None)
        if form is None:
            listed = "; ".join(" ".join(choice) for choice in choices)
            raise InputError(f"the box columns must be one of: {listed}")
        if not places("class") or len(places("objectness")) > 1:
            raise InputError("columns must name a class, and at most one objectness")
        classes = tuple(
            column if names[column] == "class" else None for column in places("class", "background")
        )
        if None in classes[1:-1]:
            raise InputError("a background class must come first or last")
        return Columns(
            form,
            tuple(places(*_BOX_NAMES)[given.index(name)] for name in form),
            classes,
            next(iter(places("objectness")), None),
            places("extra"),
            math.pi / 180 if "degrees" in names else 1.0,
        )


Spec = HeadSpec | ColumnSpec


def spec_from_dict(table: Any) -> Spec:
    names_columns = isinstance(table, dict) and "columns" in table
    return ColumnSpec.from_dict(table) if names_columns else HeadSpec.from_dict(table)


def _parsed(entry: str) -> tuple[str, int]:
    """A count of 0 is all that are left."""
    name, star, count = (part.strip() for part in entry.partition("*"))
    check_choice("a column", name, _NAMES)
    if count and not re.fullmatch("[1-9][0-9]{0,6}", count):
        raise InputError(f"{entry!r} must end in a count of columns, or in * for the rest")
    return name, int(count or 0) if star else 1
