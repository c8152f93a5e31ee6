"""What the launchers share."""

from torch import Tensor

# A thread holds a token's whole matrix of mixes. Beyond 8 streams that overflows its registers, which is only slow.
MOST_MIXED_STREAMS = 16


def require_streams(name: str, streams: int, most: int = MOST_MIXED_STREAMS) -> int:
    """Return a stream count that a kernel can take."""
    if streams > most:
        raise NotImplementedError(f"{name} takes a stream count of at most {most} on CUDA, got {streams}")
    return streams


def clear(*sums: Tensor) -> None:
    """Write sums over no tokens."""
    for tensor in sums:
        tensor.detach().zero_()
