"""How an input was read where its own content left that open. A result keeps this for whatever reads next."""

from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Conventions:
    decimal: str | None = None  # the mark of a text table
    day_first: dict[str, bool] = field(default_factory=dict)  # by column
    absent_chunks: str = "missing"
    # The readers of earlier releases, whose models must go on labelling as they did: a level is its exact
    # text, a partition's is its number, and a raster's sidecars and Sentinel-2's metadata are not looked at.
    literal: bool = False

    @classmethod
    def of(cls, header: dict[str, Any]) -> Self:
        """Those of a result's own input."""
        return cls(**header["input"].get("conventions", {"absent_chunks": "fill", "literal": True}))
