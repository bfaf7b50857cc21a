"""Maintenance commands on a store: replacing a period, rebuilding, verifying and repairing."""
