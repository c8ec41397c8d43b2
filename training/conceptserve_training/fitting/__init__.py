"""Fits with a closed form or a convex objective, which stages run as hooks."""
