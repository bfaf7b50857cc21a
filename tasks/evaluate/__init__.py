"""Evaluating the current models, earlier releases and the lists of other systems."""
