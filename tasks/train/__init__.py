"""Fitting the members, with one task for each member at each cutoff."""
