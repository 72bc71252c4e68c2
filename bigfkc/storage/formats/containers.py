"""Finding what the user means in a container of arrays."""

import posixpath
from dataclasses import replace

from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.storage.formats.arrays.tree import SPARSE_ENCODINGS, Tree
from bigfkc.storage.formats.grids.labelled import Siblings, array_source, variables_source
from bigfkc.storage.source import Selection, Source


def tree_source(tree: Tree, selection: Selection) -> Source:
    path = None if selection.array is None else selection.array.strip("/")
    if tree.encoding("") == "anndata" or tree.encoding(path or "") in SPARSE_ENCODINGS:
        from bigfkc.storage.formats.cells.annotated import annotated_source

        return annotated_source(tree, path, selection)
    if path is None or (path in tree.groups and path not in tree.arrays):
        return _group_source(tree, path or "", selection)
    if path not in tree.arrays:
        raise unknown_name("array", path, tree.matrices())
    return _member_source(tree, path, selection)


def _group_source(tree: Tree, group: str, selection: Selection) -> Source:
    siblings = _siblings(tree, group)
    weights = _weights_path(tree, group, selection)
    variables = [name for name in siblings.data_variables() if posixpath.join(group, name) != weights]
    below = [
        path for path in tree.matrices() if path.startswith(f"{group}/" if group else "") and path != weights
    ]
    candidates = [posixpath.join(group, name) for name in variables] or below
    candidates += [p for p in below if p not in candidates and not _has_dims(siblings, variables)]
    if not candidates:
        held = listing(map(tree.describe, tree.arrays)) or "nothing"
        raise InputError(f"{tree.name} has no numeric array to cluster. It holds: {held}.")
    names_variables = any(name.partition("[")[0] in siblings.arrays for name in selection.columns or ())
    if len(candidates) == 1 and not names_variables:
        source = tree_source(tree, replace(selection, array=candidates[0]))
        notes = (f"Using the array {tree.describe(candidates[0])}.", *source.layout.notes)
        return source.described(notes=notes)
    grids = {frozenset(siblings.arrays[name].dims or ()) - {selection.feature_dim} for name in variables}
    on_one_grid = _has_dims(siblings, variables) and len(grids) == 1
    if on_one_grid or (selection.columns is not None and variables):
        if selection.weights is not None and weights is None:
            raise unknown_name("array of weights", selection.weights, below)
        return variables_source(siblings, selection, tree.arrays.get(weights or ""))
    raise InputError(
        f"{tree.name} holds several arrays: {listing(map(tree.describe, candidates))}. "
        "Choose one with --array, or several of one shape with --columns."
    )


def _member_source(tree: Tree, path: str, selection: Selection) -> Source:
    group = posixpath.dirname(path)
    weights = _weights_path(tree, group, selection)
    siblings, array = _siblings(tree, group), tree.arrays[path]
    others = [other for other in tree.matrices() if other != path]
    if selection.weights and weights is None and others and not selection.weights.isdigit():
        labels = [label for dim in array.dims or () for label in siblings.labels(dim) or ()]
        if selection.weights not in labels:
            raise unknown_name("array of weights", selection.weights, others)
    return array_source(array, selection, siblings, weights=tree.arrays.get(weights or ""))


def _siblings(tree: Tree, group: str) -> Siblings:
    return Siblings(tree.name, tree.inside(group), str(tree.groups.get(group, {}).get("coordinates", "")))


def _has_dims(siblings: Siblings, names: list[str]) -> bool:
    return bool(names) and all(siblings.arrays[name].dims for name in names)


def _weights_path(tree: Tree, group: str, selection: Selection) -> str | None:
    if selection.weights is None:
        return None
    paths = [posixpath.join(group, selection.weights), selection.weights.strip("/")]
    return next((path for path in paths if path in tree.arrays), None)
