"""The decision log: one JSON line for each prediction, and checking such a log afterwards."""
