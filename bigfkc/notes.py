"""The notes that a fit leaves: each automatic choice with its reason, and each warning."""

from dataclasses import dataclass, field

from bigfkc.values import Array, Value


@dataclass(frozen=True)
class Choice(Value, name="choice"):
    """A setting that was chosen automatically, and why."""

    name: str
    value: str | float
    reason: str

    def __str__(self) -> str:
        value = f"{self.value:.4g}" if isinstance(self.value, float) else self.value
        return f"{self.name} = {value}: {self.reason}"


@dataclass(frozen=True, eq=False)
class Notes(Value, name="notes"):
    """What a fit records for the report. The notes of successive steps are joined with `+`."""

    choices: tuple[Choice, ...] = ()
    warnings: tuple[str, ...] = ()
    history: tuple[float, ...] = ()  # the objective after each iteration
    learned: dict[str, Array] = field(default_factory=dict)  # scales, kernel weights, feature weights, ...

    def __add__(self, other: "Notes") -> "Notes":
        return Notes(
            self.choices + other.choices,
            self.warnings + other.warnings,
            self.history + other.history,
            self.learned | other.learned,
        )
