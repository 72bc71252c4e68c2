"""The files that a text model uses, and the digest by which it is known wherever they lie."""

import hashlib
import json
import posixpath
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from bigfkc.encodings.onnx_weights import list_external_weights
from bigfkc.errors import InputError

TOKENIZER_FILE = "tokenizer.json"
GRAPH_FILES = ("onnx/model.onnx", "model.onnx")
# sentence-transformers once named the encoder's settings after its architecture.
_ARCHITECTURES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")


@dataclass(frozen=True)
class ModelFiles:
    """A folder of the user's, or a snapshot in the hub's cache. Files are named relative to it."""

    folder: Path

    @cached_property
    def graph(self) -> str:
        return next(filter(self._has, GRAPH_FILES), GRAPH_FILES[0])

    @cached_property
    def external_weights(self) -> list[str]:
        """The files of weights that the graph refers to. ONNX lets them have any names."""
        if not self._has(self.graph):
            return []
        try:
            locations = _inspect_file(list_external_weights, self.folder / self.graph)
        except ValueError as error:
            raise InputError(
                f"{self.folder / self.graph} cannot be loaded: {error}. Fetch the model again."
            ) from None
        return [self._resolve(posixpath.dirname(self.graph), location) for location in locations]

    @cached_property
    def modules(self) -> list[tuple[str, str]]:
        """The type and the folder of each sentence-transformers module, in the order in which they run."""
        try:
            listed = [(module["type"], module["path"]) for module in self.read_json("modules.json")]
            return [(_shorten_type(kind), self._resolve(path)) for kind, path in listed]
        except (AttributeError, KeyError, TypeError):
            raise InputError(
                f"{self.folder / 'modules.json'} does not list modules. Fetch the model again."
            ) from None

    @cached_property
    def settings(self) -> dict[str, str]:
        """The file for each kind of setting. Any of them may be absent."""
        folders = {"Transformer": "", "Pooling": "1_Pooling"} | dict(self.modules)
        encoder_files = [
            self._resolve(folders["Transformer"], f"sentence_{name}_config.json") for name in _ARCHITECTURES
        ]
        return {
            "modules": "modules.json",
            "pooling": self._resolve(folders["Pooling"], "config.json"),
            "encoder": next(filter(self._has, encoder_files), encoder_files[0]),
            "sentences": "config_sentence_transformers.json",
            "tokenizer": "tokenizer_config.json",
            "architecture": "config.json",
        }

    @cached_property
    def digest(self) -> str:
        """A digest of the contents of all the files that shape the vectors."""
        by_role = {role: self._digest_file(name).hex() for role, name in self._used.items()}
        return hashlib.sha256(json.dumps(by_role, sort_keys=True).encode()).hexdigest()[:40]

    @cached_property
    def released_digest(self) -> str:
        """The digest by which release 0.2.0 knew a folder. It misses the pooling, and some weights."""
        patterns = ["*.json", *GRAPH_FILES, *(f"{name}?data" for name in GRAPH_FILES)]
        paths = sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()})
        return hashlib.sha256(b"".join(_inspect_file(_hash_file, path) for path in paths)).hexdigest()[:40]

    @property
    def n_bytes(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self._used.values())

    def list_missing(self, *, with_settings: bool) -> list[str]:
        """List the absent files that the model needs to run, and perhaps to be set up for the first time."""
        needed = [TOKENIZER_FILE, self.graph, *self.external_weights]
        if with_settings and "Pooling" in dict(self.modules):
            needed.append(self.settings["pooling"])
        return [name for name in needed if not self._has(name)]

    def read_json(self, name: str) -> Any:
        """Return a file's content, which is empty if the file is absent."""
        try:
            return json.loads((self.folder / name).read_bytes()) if self._has(name) else {}
        except ValueError:
            raise InputError(f"{self.folder / name} is not JSON. Fetch the model again.") from None

    @property
    def _used(self) -> dict[str, str]:
        weights = {f"weights {number}": name for number, name in enumerate(self.external_weights)}
        by_role = {"vocabulary": TOKENIZER_FILE, "graph": self.graph} | weights | self.settings
        return {role: name for role, name in by_role.items() if self._has(name)}

    def _has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def _digest_file(self, name: str) -> bytes:
        return _inspect_file(_hash_file, self.folder / name)

    def _resolve(self, *parts: str) -> str:
        """Join the parts of a path that the model names. It must not lead to other files on this machine."""
        name = posixpath.normpath(posixpath.join(*parts))
        if name.partition("/")[0] in ("", ".."):
            raise InputError(
                f"The model in {self.folder} refers to {name}, outside its folder. Choose another model."
            )
        return name


def _shorten_type(kind: str) -> str:
    """Drop the package from a module of sentence-transformers' own. Any other is custom code."""
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").digest()


def _inspect_file(inspect: Callable[[Path], Any], path: Path) -> Any:
    """Return `inspect(path)`, which is kept until the file changes. Serving asks for it on each request."""
    status = path.stat()
    return _inspect_version(
        inspect, path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    )


@lru_cache(maxsize=256)
def _inspect_version(inspect: Callable[[Path], Any], path: Path, version: tuple[int, ...]) -> Any:
    return inspect(path)
