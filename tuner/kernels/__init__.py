"""Which kernels matter to a model and its traffic, and which variants of them are worth a trial."""
