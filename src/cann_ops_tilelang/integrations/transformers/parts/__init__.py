"""What the architectures have in common. A part is a mixin that replaces the forward of a class in transformers."""
