"""Numerics on NumPy arrays, with no I/O. Tables are laid out as (features, rows)."""
