"""Offline evaluation on the window after a cutoff, and selection of the model to publish."""
