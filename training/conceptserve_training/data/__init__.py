"""Labelled data: finding it on disk, splitting it, and feeding it to a model."""
