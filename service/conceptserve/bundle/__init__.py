"""The bundle: one immutable, checksummed version of a model."""
