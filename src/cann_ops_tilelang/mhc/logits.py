"""The layout of a token's logits: M for the mix into a sublayer, M for the mix out of it, and M² between streams."""


def logit_count(streams: int) -> int:
    """Return how many logits a token's mixes take."""
    return streams * (streams + 2)
