"""Frozen values of plain arrays, and their form as JSON plus arrays. Nothing stored is ever pickled."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, ClassVar, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from bigfkc.errors import InputError

Array: TypeAlias = NDArray[Any]

ENTRY_POINTS = "bigfkc.models"
_REGISTRY: dict[str, type["Value"]] = {}
_MIGRATIONS: dict[str, Callable[..., Any]] = {}

Migration = TypeVar("Migration", bound=Callable[..., Any])


class Value:
    """Base of every dataclass that can be stored. `class X(Value, name="x")` registers it under that name.

    Fields may hold arrays, JSON scalars, tuples, dicts with string keys, and other values. The name and the
    field names are part of the stored format: give a new field a default, and any other change a `migration`.
    """

    stored_name: ClassVar[str]

    def __init_subclass__(cls, name: str | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.stored_name = name or cls.__dict__.get("stored_name") or cls.__name__
        known = _REGISTRY.get(cls.stored_name)
        if known and not _may_replace(known, cls):
            raise TypeError(
                f"{cls.__module__}.{cls.__name__} and {known.__module__}.{known.__name__} would both be "
                f'stored as {cls.stored_name!r}. Name yours otherwise: class {cls.__name__}(..., name="...").'
            )
        _REGISTRY[cls.stored_name] = cls

    def __getstate__(self) -> dict[str, Any]:
        # Cached tables are derived from the fields, and are cheaper to rebuild than to send to a worker.
        return {field.name: getattr(self, field.name) for field in _fields(self)}


def _may_replace(known: type[Value], new: type[Value]) -> bool:
    """Tell whether `new` is the same type, defined again by a notebook's cell or an imported script."""
    if known.stored_name == known.__name__ and inspect.isabstract(known):
        return True  # a base, which no store names
    modules = {known.__module__, new.__module__}
    return known.__name__ == new.__name__ and len(modules - {"__main__", "__mp_main__"}) <= 1


def migration(name: str) -> Callable[[Migration], Migration]:
    """Register the function that turns the stored fields of a retired or changed type into today's value."""

    def register(function: Migration) -> Migration:
        _MIGRATIONS[name] = function
        return function

    return register


def flatten(value: Any) -> tuple[Any, dict[str, Array]]:
    """Split a value into a JSON document and the arrays that it names."""
    arrays: dict[str, Array] = {}
    return _to_json(value, "value", arrays), arrays


def _to_json(item: Any, path: str, arrays: dict[str, Array]) -> Any:
    match item:
        case np.ndarray():
            arrays[path] = item
            return {"array": path}
        case Value():
            names = [field.name for field in _fields(item)]
            fields = {name: _to_json(getattr(item, name), f"{path}.{name}", arrays) for name in names}
            return {"type": item.stored_name, "fields": fields}
        case dict():
            return {"items": {key: _to_json(item[key], f"{path}.{i}", arrays) for i, key in enumerate(item)}}
        case tuple() | list():
            return [_to_json(member, f"{path}.{i}", arrays) for i, member in enumerate(item)]
        case np.generic():
            return _to_json(item.item(), path, arrays)
        case float() if not np.isfinite(item):
            return {"float": repr(item)}  # strict JSON has no NaN or infinity
        case None | bool() | int() | float() | str():
            return item
    raise TypeError(f"{path} is a {type(item).__name__}; a stored value holds only arrays and JSON.")


def rebuild(document: Any, arrays: Mapping[str, Array]) -> Any:
    """Undo `flatten`. Lists come back as tuples."""
    match document:
        case {"array": path}:
            return arrays[path]
        case {"type": name, "fields": fields}:
            build = _MIGRATIONS.get(name) or registered(name)
            return build(**{key: rebuild(item, arrays) for key, item in fields.items()})
        case {"items": items}:
            return {key: rebuild(item, arrays) for key, item in items.items()}
        case {"float": text}:
            return float(text)
        case list():
            return tuple(rebuild(item, arrays) for item in document)
    return document


def _fields(value: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(value)


def registered(name: str) -> type[Value]:
    """Return the type that is stored under this name."""
    if name not in _REGISTRY:
        # Installed packages say which modules define values; a store never does.
        for entry in entry_points(group=ENTRY_POINTS):
            entry.load()
    if name not in _REGISTRY:
        raise InputError(
            f"The stored model is of a type, {name!r}, that is not known here. Import the module that "
            f"defines it first, or install the package that lists it under the {ENTRY_POINTS} entry points."
        )
    return _REGISTRY[name]


def stored_bytes(value: Any) -> int:
    """Return the size of all the arrays in a value."""
    return sum(array.nbytes for array in flatten(value)[1].values())
