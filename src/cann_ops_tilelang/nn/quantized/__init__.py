"""Layers whose weights stay in FP8 or FP4."""
