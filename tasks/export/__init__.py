"""Consumers of the live release: the databases that serve it, and Prefect automations."""
