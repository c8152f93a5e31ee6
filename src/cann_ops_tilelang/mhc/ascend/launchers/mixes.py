"""Launchers of the steps from logits to mixes."""
