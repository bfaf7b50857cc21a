"""Bayesian optimisation on a graph of hyperparameter values, as an Optuna sampler."""
