"""The functions that turn a router's logits into scores."""

from enum import IntEnum


class ScoringFunc(IntEnum):
    """The choices of `scoring_func`. An operator takes a member's name, which `str` gives."""

    SIGMOID = 0
    SQRTSOFTPLUS = 1
    SOFTMAX = 2
    IDENTITY = 3

    def __str__(self) -> str:
        return self.name.lower()

    @classmethod
    def from_str(cls, label: str) -> "ScoringFunc":
        """Return the member of this name, in any case."""
        if not isinstance(label, str):
            raise TypeError(f"scoring_func must be a string, got {type(label).__name__}")
        if label.upper() not in cls.__members__:
            raise ValueError(f"scoring_func must be one of {', '.join(map(str, cls))}, got {label!r}")
        return cls[label.upper()]


SIGMOID, SQRTSOFTPLUS, SOFTMAX, IDENTITY = map(int, ScoringFunc)
