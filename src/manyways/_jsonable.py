"""Any value as JSON types."""

import json
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from ._image import File, Image
from ._prediction import Prediction
from ._text import to_json


def jsonable(value: Any, images: list[str] | None = None) -> Any:
    """The value as JSON types. Raises ValueError or TypeError where it has no such form.

    Given a list, each image's URL is moved into it and a numbered mark is left in its place.
    """
    if isinstance(value, dict):
        value = dict(value)  # pydantic would go past a row's methods, which note what is read.
    return to_jsonable_python(value, fallback=partial(_unusual, images))


def json_or_repr(value: Any) -> Any:
    """Any value as strict JSON types, for a record that must be written whatever it holds."""
    if value is None or type(value) in (bool, int):
        return value

    def unusual(item: Any) -> Any:
        try:
            return jsonable(item)
        except (TypeError, ValueError):
            return repr(item)

    plain = to_jsonable_python(value, fallback=unusual, bytes_mode="base64", inf_nan_mode="strings")
    return json.loads(to_json(plain), parse_constant=str)


def _unusual(images: list[str] | None, value: Any) -> Any:
    if isinstance(value, Image | File):
        if images is None:
            return value.url
        images.append(value.url)
        return f"[{type(value).__name__.lower()} {len(images)}]"
    if isinstance(value, Prediction):
        return vars(value)
    if hasattr(value, "to_dict") and hasattr(value, "iloc"):
        return _labelled(value)
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def _labelled(table: Any) -> Any:
    """A pandas Series or DataFrame, with its index unless that only counts the rows."""
    counts = table.index.name is None and list(table.index) == list(range(len(table)))
    table = table.astype(object).where(table.notna(), None)
    if table.ndim == 1 and counts:
        return table.tolist()
    if table.ndim == 1 and table.index.is_unique:
        return {str(label): cell for label, cell in table.items()}
    table = table if counts else table.reset_index(allow_duplicates=True)
    names = list(map(str, table.columns))
    if len(set(names)) < len(names):
        return [names, *table.to_numpy().tolist()]
    return [dict(zip(names, row, strict=True)) for row in table.to_numpy().tolist()]
