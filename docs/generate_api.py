"""Write api.md from the public names' signatures and docstrings. Run `python docs/generate_api.py`."""

import ast
import dataclasses
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import bigfkc

PAGE = Path(__file__).with_name("api.md")
_HEAD = """# Python reference

Generated from the source by `python docs/generate_api.py`. Every name is in `bigfkc`. An option's name
is also its key in a job file. Python's `help` shows each member's own parameters.
"""


def page() -> str:
    things = {name: getattr(bigfkc, name) for name in bigfkc.__all__ if name != "__version__"}
    first = things["FuzzyKernelClustering"]
    sections = [_HEAD]
    for name, thing in things.items():
        # The papers' estimators share the first one's parameters and methods, which are told once.
        sibling = thing is not first and hasattr(thing, "predict_proba")
        text = inspect.cleandoc(thing.__doc__ or "")
        parts = [f"## {name}", _declaration(thing), text.split("\n\n")[0] if sibling else _prose(text)]
        if inspect.isclass(thing):
            parts.append(_members(thing, known=dir(first) if sibling else ()))
        sections.append("\n\n".join(filter(None, parts)) + "\n")
    return "\n".join(sections)


def _node(thing):
    """Annotations are shown as they were written, which does not vary with any library's version."""
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def _own_classes(kind):
    return [base for base in reversed(kind.__mro__) if base.__module__.startswith("bigfkc.")]


def _declaration(thing) -> str:
    if inspect.isfunction(thing):
        node, lines = _node(thing), []
        positional = [None] * (len(node.args.args) - len(node.args.defaults)) + node.args.defaults
        for arguments, defaults in (
            (node.args.args, positional),
            (node.args.kwonlyargs, node.args.kw_defaults),
        ):
            if arguments and arguments is node.args.kwonlyargs:
                lines.append("*")
            for argument, default in zip(arguments, defaults, strict=True):
                lines.append(ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else ""))
        returns = f" -> {ast.unparse(node.returns)}"
    elif dataclasses.is_dataclass(thing) and thing is not bigfkc.Result:
        statements = (statement for base in _own_classes(thing) for statement in _node(base).body)
        fields = {s.target.id: ast.unparse(s) for s in statements if isinstance(s, ast.AnnAssign)}
        lines, returns = [], ""
        for name, parameter in inspect.signature(thing).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY and "*" not in lines:
                lines.append("*")
            lines.append(re.sub(r"field\(default_factory=(\w+)\)", r"\1()", fields[name]))
    else:
        return ""
    return (
        f"```python\n{thing.__name__}(\n" + "".join(f"    {line},\n" for line in lines) + f"){returns}\n```"
    )


def _prose(docstring: str) -> str:
    """Turn a numpydoc docstring into Markdown."""
    opening, *rest = re.split(r"\n\n(\w+)\n-{3,}\n", docstring)
    parts = [opening]
    for title, body in zip(rest[::2], rest[1::2], strict=True):
        if title == "Examples":
            parts.append(f"```pycon\n{body}\n```")
            continue
        rows = []
        for head, meaning in re.findall(r"^(\S.*)\n((?: {4}.*\n?)+)", body, re.M):
            name, _, kind = head.partition(" : ")
            # The declaration above gives the types, but not the shapes of arrays.
            shape = re.search(r"of shape \(.*?\)", kind)
            rows.append((name, f"{meaning} An array is {shape[0]}." if shape else meaning))
        parts.append(_table(title, rows))
    return "\n\n".join(parts)


def _members(kind, known) -> str:
    rows = {}
    for name, member in (item for base in _own_classes(kind) for item in vars(base).items()):
        if name.startswith("_") or name in known:
            continue
        if isinstance(member, property | cached_property):
            rows[name] = name, member.__doc__
        elif inspect.isfunction(member):
            arguments = ", ".join(list(inspect.signature(member).parameters)[1:])
            rows[name] = f"{name}({arguments})", member.__doc__
    told = [(name, inspect.cleandoc(text).split("\n\n")[0]) for name, text in rows.values() if text]
    return _table("Members", told) if told else ""


def _table(title: str, rows: list[tuple[str, str]]) -> str:
    cells = ((name, " ".join(meaning.split()).replace("|", r"\|")) for name, meaning in rows)
    return "\n".join([f"| {title} | |", "| --- | --- |", *(f"| `{name}` | {text} |" for name, text in cells)])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
