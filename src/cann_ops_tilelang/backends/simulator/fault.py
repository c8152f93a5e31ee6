"""The error that ends a simulated launch."""

from dataclasses import dataclass

_QUOTED_CHARACTERS = 400


@dataclass(eq=False)
class SimulatorFault(RuntimeError):
    """A kernel did something that is wrong on the device, or that the simulator does not model.

    Attributes:
        kernel: The kernel's name.
        kind: `"bounds"`, `"alignment"`, `"race"`, `"deadlock"`, `"conflict"`, `"undefined"`, `"assertion"` or
            `"unmodelled"`.
        detail: What happened.
        source: The generated source.
        line: The line of `source` that was running, counted from 1, or 0 if it is not known.
        core: The core, or on CUDA the block's number; or `None` if the kernel did not start.
        buffer: The name of the tensor or on-chip buffer, if one was involved.
        memory: The core's on-chip memory at the fault, or nothing if the core had already finished.
        layout: The bytes of `memory` that each buffer takes.
        unit: What `core` counts: `"core"` or `"block"`.
        origin: The file, number and text of the line of a user's kernel that `line` comes from, if that is known.
    """

    kernel: str
    kind: str
    detail: str
    source: str
    line: int
    core: int | None
    buffer: str | None
    memory: bytes
    layout: dict[str, range]
    unit: str = "core"
    origin: str | None = None

    def __post_init__(self) -> None:
        # Pickling an exception replays its `args`.
        super().__init__(*vars(self).values())

    def __repr__(self) -> str:
        return f"SimulatorFault({str(self)!r})"

    def __str__(self) -> str:
        places = [self.kernel]
        if self.core is not None:
            places.append(f"{self.unit} {self.core}")
        if self.buffer:
            places.append(f"buffer {self.buffer}")
        text = f"{self.kind} fault in {', '.join(places)}: {self.detail}"
        if self.origin:
            text += f"\n  {self.origin}"
        if self.line:
            code = self.source.splitlines()[self.line - 1].strip()
            text += f"\n  generated line {self.line}: {code[:_QUOTED_CHARACTERS]}"
        return text

    def dump(self, buffer: str | None = None) -> str:
        """Return one buffer, or all of them, as hexadecimal rows of 32 bytes."""
        rows = []
        for name in self.layout if buffer is None else [buffer]:
            rows.append(f"{name}:")
            rows += [f"{at:8d}  {self.memory[at : at + 32].hex(' ', -4)}" for at in self.layout[name][::32]]
        return "\n".join(rows)
