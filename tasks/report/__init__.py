"""Presenting releases: the HTML report, the front page and Prefect artifacts."""
