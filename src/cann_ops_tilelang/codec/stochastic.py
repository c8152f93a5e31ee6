"""The random numbers of stochastic rounding. Each is a hash of an element's position and of its whole block.

So a call repeats, while a change to any bit of a block draws anew for all its elements, also those that kept their
value. With p an element's index in the matrix and b its fp32 bits, in unsigned 32-bit arithmetic:

    key    = (2p + 1) * GOLDEN
    term   = fold(fold(b, 16) * key, 16)                where fold(v, n) = v ^ (v >> n)
    digest = the sum of the block's terms
    number = fold(fold(digest + key, 16) * FIRST_FACTOR, 13) * SECOND_FACTOR >> 9

The magnitude goes up if `number / 2^23` is below its distance from the value beneath, in steps.

A sum can be taken in any order. The key is odd, so each b has a term of its own, and that of +0 is 0: lanes past the
matrix need only be cleared.
"""

GOLDEN = 0x9E3779B9
FIRST_FACTOR, SECOND_FACTOR = 0x85EBCA6B, 0xC2B2AE35  # those of MurmurHash3's finalizer
NUMBER_BITS = 23

UNSCALED_BLOCK = 128
"""A cast without scales takes its tensor as one row, with blocks of this width."""
