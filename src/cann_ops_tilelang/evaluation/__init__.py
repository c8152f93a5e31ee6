"""The case list, and what is done with it: checking, timing and golden files. It needs no pytest."""
