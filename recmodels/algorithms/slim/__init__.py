"""SLIM, the sparse linear item-item model, and its three coordinate descent solvers."""
