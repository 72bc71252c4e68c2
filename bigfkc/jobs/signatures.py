"""Functions and estimators whose parameters are options take their documentation from the declaration."""

import inspect
import os
import re
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from bigfkc.errors import unknown_name
from bigfkc.options import Declared, flag

Path = str | os.PathLike[str]
Public = TypeVar("Public", bound=Callable[..., Any])

_AFTER_PARAMETERS = re.compile(r"\n\n(?=(?:Returns|Raises|Attributes)\n-)|\Z")


def takes(options: type[Declared]) -> Callable[[Public], Public]:
    """Add each option that the docstring's Parameters leave out. A mistyped keyword is an InputError."""

    def decorate(public: Public) -> Public:
        names = list(inspect.signature(public).parameters)
        public.__doc__ = documented(inspect.cleandoc(public.__doc__ or ""), names, options)
        if inspect.isclass(public):
            return public

        @wraps(public)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            for name in keywords.keys() - set(names):
                raise unknown_name("option", name, names)
            return public(*arguments, **keywords)

        return cast(Public, checked)

    return decorate


def documented(docstring: str, names: list[str], options: type[Declared]) -> str:
    entries = ""
    for name in names:
        if name in options.model_fields and not re.search(rf"^{name}$", docstring, re.M):
            text = f"{options.model_fields[name].description} (`{flag(name)}`)"
            entries += f"\n{name}\n" + textwrap.indent(
                textwrap.fill(text, 100, break_on_hyphens=False), "    "
            )
    return _AFTER_PARAMETERS.sub(lambda found: entries + found[0], docstring, count=1)
