"""Comparing two versions of a model on the same labelled examples. Needs no torch."""
