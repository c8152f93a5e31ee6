"""The limit on blocks that all back ends share. Each `launching` refuses what only its own kernels cannot take."""

from cann_ops_tilelang.runtime import Call, Limit

BLOCK_WIDTH = Limit("block width", cpu=2**20, ascend=2**20, cuda=2**20)
"""A width is a constant of a kernel. A height is passed at launch, or chooses among a few tilings."""


def require_block(call: Call, block: tuple[int, int], columns: int) -> None:
    """Refuse blocks that are too wide. One that spans its row may have any size, since a kernel takes it as the row."""
    if block[1] > BLOCK_WIDTH.on(call.backend) and block[1] < columns:
        BLOCK_WIDTH.require(call, block[1])
