"""Faults done to real servers on loopback. Each scenario returns its figures. Linux only."""
