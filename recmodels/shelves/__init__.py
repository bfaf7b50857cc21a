"""Shelves: additional recommendation lists, one module per kind. `base` has the interface."""
