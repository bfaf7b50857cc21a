"""Embedding networks for rating prediction, stacked under a ridge meta-learner."""
