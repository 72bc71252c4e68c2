"""Files of hints: two numbers a line. They need no CSV parser, and so not the `tables` extra."""

import codecs
import os
import re
from pathlib import Path

import numpy as np

from bigfkc.errors import InputError
from bigfkc.values import Array

_NUMBER, _GAP = r'"?([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)"?', r"(?: *[,;|\t] *| +)"


def read_pairs(path: str | os.PathLike[str], option: str) -> Array:
    """The numbers in the file, shape (n_lines, 2). A header, comments and blank lines are passed over."""
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as fault:
        raise InputError(f"{option}: cannot read {path}: {fault.strerror}. Give a local CSV file.") from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    numbered = enumerate(content.decode("utf-16" if wide else "utf-8-sig", "replace").splitlines(), start=1)
    lines = [(number, line.strip(" ")) for number, line in numbered if not re.match(r" *#|[\s,;|]*$", line)]
    # pandas and R write their own row index first, under an empty name.
    indexed = bool(lines and re.match(r'("")?[,;|\t]', lines[0][1]))
    has_header = indexed or bool(lines and not re.search(rf"(^|[,;|\t] *){_NUMBER}({_GAP}|$)", lines[0][1]))
    pair, pairs = re.compile(rf"[^,;|\t]*{_GAP}" * indexed + rf"{_NUMBER}{_GAP}{_NUMBER}[\s,;|]*"), []
    for number, line in lines[has_header:]:
        if not (found := pair.fullmatch(line)):
            raise InputError(
                f"{option}: line {number} of {path} reads {line[:60]!r}. "
                "Each line must hold two whole numbers, as in 12,7."
            )
        pairs.append(found.groups())
    return np.array(pairs, np.float64).reshape(-1, 2)
