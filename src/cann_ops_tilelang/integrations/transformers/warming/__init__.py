"""Finding the kernels that a model needs before it calls them, by running a stand-in that has no weights."""
