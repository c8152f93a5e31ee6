"""The sizes of the cores of Ascend 950."""

VECTOR_BYTES = 256
BLOCK_BYTES = 32  # the alignment of buffers, copies and whole-register accesses in UB

# Of UB's 256 KiB, the toolchain reserves 8. SIMT code takes at least another 32 as its data cache.
UB_BYTES = 248 * 1024
UB_BYTES_WITH_SIMT = 216 * 1024

CUBE_BYTES = {"L1": 512 * 1024, "L0A": 64 * 1024, "L0B": 64 * 1024, "L0C": 256 * 1024, "SS": 3 * 1024}


def require_ub_fits(kernel_name: str, ub_bytes: int, uses_simt: bool) -> None:
    """Raise `NotImplementedError` if a kernel's buffers overflow UB. TileLang lowers such a kernel without a word."""
    limit = UB_BYTES_WITH_SIMT if uses_simt else UB_BYTES
    if ub_bytes > limit:
        raise NotImplementedError(
            f"{kernel_name} needs {ub_bytes} bytes of unified buffer (UB), but Ascend 950 has {limit} "
            f"({limit // 1024} KiB){' for a kernel with SimtVF' if uses_simt else ''}"
        )


def require_cube_buffer_fits(kernel_name: str, buffer_name: str, memory: str, end: int) -> None:
    """Raise `NotImplementedError` if a buffer ends beyond that memory of the Cube."""
    if end > CUBE_BYTES[memory]:
        raise NotImplementedError(
            f"{kernel_name} needs {end} bytes of {memory} up to the end of {buffer_name}, but Ascend 950 has "
            f"{CUBE_BYTES[memory]} ({CUBE_BYTES[memory] // 1024} KiB)"
        )
