"""The reader of a group of arrays: one of its members, or several variables side by side."""

import itertools
import posixpath

from bigfkc.errors import InputError, listing, unknown_name
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.formats.arrays.tree import SPARSE_ENCODINGS, Tree
from bigfkc.storage.formats.columns import positions
from bigfkc.storage.formats.grids.gridded import gridded_source
from bigfkc.storage.formats.grids.labelled import Siblings, array_source, on_grid, weighted_by
from bigfkc.storage.source import Selection, Source


def group_source(tree: Tree, selection: Selection) -> Source:
    group = tree.resolved((selection.array or "").strip("/"))
    asked = [name.partition("[")[0] for name in (*(selection.columns or ()), selection.weights) if name]
    tree.require_readable(*asked, *(posixpath.join(group, name) for name in asked))
    if group in tree.arrays or tree.encoding(group) in SPARSE_ENCODINGS:
        return _member_source(tree, group, selection)
    if group not in tree.groups:
        tree.require_readable(group)
    source = _chosen_source(tree, group, selection)
    lost = [
        f"{path} in {tree.name} cannot be read ({cause}), and is left out."
        for path, cause in tree.unreadable.items()
        if posixpath.dirname(path) == group and not selection.columns
    ]
    return source.described(warnings=(*source.layout.warnings, *lost))


def _chosen_source(tree: Tree, group: str, selection: Selection) -> Source:
    if group and group not in tree.groups:
        raise unknown_name("array", group, tree.matrices())
    siblings, weights = _siblings(tree, group), _weights_path(tree, group, selection)
    below = [path for path in tree.matrices() if path.startswith(group and f"{group}/") and path != weights]
    variables = {posixpath.join(group, name): siblings.arrays[name] for name in siblings.data_variables()}
    variables.pop(weights or "", None)
    named = bool(variables) and all(array.dims for array in variables.values())
    candidates = list(variables if named else dict.fromkeys([*variables, *below]))
    if images := _images(tree, group):
        candidates, variables, named = images, {}, False
    if not candidates:
        tree.require_readable(*tree.unreadable)
        held = listing(map(tree.describe, tree.arrays)) or "nothing"
        raise InputError(f"{tree.name} has no numeric array to cluster. It holds: {held}.")
    owners = {name.partition("[")[0] for name in selection.columns or ()}
    names_variables = not images and not owners.isdisjoint(siblings.arrays)
    if len(candidates) == 1 and not names_variables:
        source = _member_source(tree, candidates[0], selection)
        return source.described(
            notes=(f"Using the array {tree.describe(candidates[0])}.", *source.layout.notes)
        )
    grids = {frozenset(array.dims or ()) - {selection.feature_dim} for array in variables.values()}
    if not (named and len(grids) == 1) and not (selection.columns and variables):
        raise InputError(
            f"{tree.name} holds several arrays: {listing(map(tree.describe, candidates))}. "
            "Choose one with --array, or several of one shape with --columns."
        )
    if selection.weights is not None and weights is None:
        raise unknown_name("array of weights", selection.weights, below)
    return variables_source(siblings, selection, tree.arrays.get(weights or ""))


def variables_source(siblings: Siblings, selection: Selection, weights: StoredArray | None) -> Source:
    """Each array is one feature, or several if it has the feature dimension."""
    along, offered = selection.feature_dim, _features(siblings, selection.feature_dim)
    names = [name for name in siblings.data_variables() if siblings.arrays[name] is not weights]
    if selection.columns is not None:
        known = list(dict.fromkeys([*siblings.data_variables(), *offered]))
        names = [known[position] for position in positions(selection.columns, known, "variable")]
    # A variable's name stands for all of its features.
    chosen = [k for name in names for k in ([name] if name in offered else _of_variable(name, offered))]
    arrays = [siblings.arrays[offered[name][0]] for name in chosen]
    fullest = max(arrays, key=lambda array: len(set(array.dims or array.shape) - {along}))
    lengths = {dim: n for dim, n in zip(fullest.dims or (), fullest.shape, strict=False) if dim != along}
    dims, grid = tuple(lengths) or None, tuple(lengths.values()) or fullest.shape
    source = gridded_source(
        [
            on_grid(siblings.arrays[owner], dims, grid, along).taking([position for _, position in run])
            for owner, run in itertools.groupby(map(offered.__getitem__, chosen), key=lambda pair: pair[0])
        ],
        siblings.coordinates(dims, fullest) if dims else None,
        name=siblings.name,
        grid=grid,
        dims=dims,
        feature_names=tuple(chosen),
        default_scale="standard" if len({id(array) for array in arrays}) > 1 else "none",
        notes=()
        if selection.columns
        else (f"Using the variables {listing(names)}; --columns chooses others.",),
    )
    return weighted_by(source, weights and on_grid(weights, dims, grid))


def _images(tree: Tree, group: str) -> list[str]:
    """The finest level of the group's own image, or else of those below it, without their label images."""
    if group in tree.images:
        return [tree.images[group]]
    below = {name: level for name, level in tree.images.items() if name.startswith(group and f"{group}/")}
    return [level for name, level in below.items() if "labels" not in name[len(group) :].split("/")]


def _member_source(tree: Tree, path: str, selection: Selection) -> Source:
    tree.require_readable(path)
    group = posixpath.dirname(path)
    siblings, weights = _siblings(tree, group), tree.arrays.get(_weights_path(tree, group, selection) or "")
    array, others = tree.arrays.get(path), [other for other in tree.matrices() if other != path]
    if selection.weights and not weights and not (array and (selection.weights.isdigit() or not others)):
        labels = (label for dim in (array and array.dims) or () for label in siblings.labels(dim) or ())
        if selection.weights not in labels:
            raise unknown_name("array of weights", selection.weights, others)
    if array:
        return array_source(array, selection, siblings, weights=weights)
    from bigfkc.storage.formats.cells.sparse import sparse_source

    return weighted_by(sparse_source(tree, path, selection, None), weights)


def _features(siblings: Siblings, feature_dim: str | None) -> dict[str, tuple[str, int]]:
    """Each feature's name, with its variable and its position in that."""
    all_dims = dict.fromkeys(dim for array in siblings.arrays.values() for dim in array.dims or ())
    if feature_dim is not None and feature_dim not in all_dims:
        raise unknown_name("dimension", feature_dim, all_dims)
    offered: dict[str, tuple[str, int]] = {}
    for name, array in siblings.arrays.items():
        if array.dims and feature_dim in array.dims and name != feature_dim:
            labels = siblings.labels(feature_dim) or range(array.shape[array.dims.index(feature_dim)])
            offered |= {f"{name}[{label}]": (name, position) for position, label in enumerate(labels)}
        elif array.is_numeric and array.shape:
            offered[name] = (name, 0)
    return offered


def _of_variable(name: str, offered: dict[str, tuple[str, int]]) -> list[str]:
    return [feature for feature, (owner, _) in offered.items() if owner == name]


def _siblings(tree: Tree, group: str) -> Siblings:
    return Siblings(tree.name, tree.inside(group), str(tree.groups.get(group, {}).get("coordinates", "")))


def _weights_path(tree: Tree, group: str, selection: Selection) -> str | None:
    name = (selection.weights or "").strip("/")
    return next(
        (p for p in map(tree.resolved, (posixpath.join(group, name), name)) if p in tree.arrays), None
    )
