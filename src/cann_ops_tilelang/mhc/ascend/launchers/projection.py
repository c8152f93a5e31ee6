"""Launchers of the projection onto the logits."""
