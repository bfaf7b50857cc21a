"""Parsers from the values of users' files and frames to ids, numbers and times."""
