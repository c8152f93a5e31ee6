"""How the hash divides its work and UB. The launcher reads this too, so it imports no TileLang."""

MAX_TABLES = 4096
"""The most tables of all layers together. Every core holds their sizes, offsets and multipliers."""

TILE_INDICES = 4096
"""The most indices of one layer in a task. Those of one token always fit."""

THREADS = 512

MAX_ELEMENTS = 2**31 - 1 - 2 * TILE_INDICES
"""The most ids, and the most indices of one layer, whose places fit 32 bits."""


def tile_tokens(tokens: int, columns: int, cores: int) -> int:
    """Return the tokens of a task: an even share for each core, but enough to give each thread an index."""
    most = TILE_INDICES // columns
    waves = -(-tokens // (cores * most))
    return max(-(-tokens // (cores * waves)), THREADS // columns)
