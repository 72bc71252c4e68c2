"""Finding the files in which an ONNX graph keeps its weights, without loading the graph."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# For each message of onnx.proto, the numbers of the fields that can lead to a tensor, and their messages.
_NESTED_MESSAGES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse_tensor"},
    "node": {5: "attribute"},
    "attribute": {
        5: "tensor",
        6: "graph",
        10: "tensor",
        11: "graph",
        22: "sparse_tensor",
        23: "sparse_tensor",
    },
    "sparse_tensor": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external_data"},
}
_KEY_FIELD, _VALUE_FIELD = 1, 2  # of an entry in a tensor's external data
_VARINT, _LENGTH_DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # of the other wire types


def list_external_weights(graph: Path) -> list[str]:
    """Return the files that the graph names, relative to its folder. Raise ValueError if it is damaged."""
    with graph.open("rb") as file:
        return sorted(set(_iter_locations(file, "model", graph.stat().st_size)))


def _iter_locations(file: BinaryIO, message: str, size: int) -> Iterator[str]:
    if message == "external_data":
        entry = {number: file.read(length) for number, length in _iter_fields(file, size)}
        if entry.get(_KEY_FIELD) == b"location":
            yield os.fsdecode(entry.get(_VALUE_FIELD, b""))
        return
    for number, length in _iter_fields(file, size):
        if nested := _NESTED_MESSAGES[message].get(number):
            yield from _iter_locations(file, nested, length)


def _iter_fields(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """Yield the number and length of each text or message in the next bytes, with the file at its start."""
    end = file.tell() + size
    while file.tell() < end:
        number, wire_type = divmod(_read_varint(file), 8)
        if wire_type == _VARINT:
            _read_varint(file)
        elif wire_type in _FIXED_BYTES:
            file.seek(_FIXED_BYTES[wire_type], os.SEEK_CUR)
        elif wire_type == _LENGTH_DELIMITED:
            length = _read_varint(file)
            field_end = file.tell() + length
            if field_end > end:
                raise ValueError("it is cut short")
            yield number, length
            file.seek(field_end)
        else:
            raise ValueError("it is not ONNX")


def _read_varint(file: BinaryIO) -> int:
    value = shift = 0
    while byte := file.read(1):
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
        shift += 7
    raise ValueError("it is cut short")
