"""The patched classes of each architecture, in a module with the name that it has in `transformers.models`."""
