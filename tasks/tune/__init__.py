"""Hyperparameter search, and storing its results for later runs."""
