"""Erasure of users, and expiry of old events."""
