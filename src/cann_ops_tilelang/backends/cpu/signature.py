"""How a launch turns Python arguments into the values that a kernel takes."""

from typing import NamedTuple


class Signature(NamedTuple):
    """A kernel receives its arguments, then `sizes`, then `strides`, in eight bytes each."""

    kinds: list[str]
    """Of each argument: a `dense` or `strided` tensor, an `integer` or a `real`."""
    sizes: list[tuple[int, int]]
    """The argument and axis that give each symbolic size: the first that is declared with it."""
    strides: list[tuple[int, int]]
    """Likewise for each symbolic stride."""

    def positions(self, *kinds: str) -> list[int]:
        """Return the positions of the arguments of these kinds."""
        return [position for position, kind in enumerate(self.kinds) if kind in kinds]

    def struct_format(self) -> str:
        """Return the `struct` codes of all the values."""
        arguments = "".join({"integer": "q", "real": "d"}.get(kind, "P") for kind in self.kinds)
        return arguments + "q" * (len(self.sizes) + len(self.strides))
