"""nightrec's lists and CPU time beside those of tuned peers, each in its own environment."""
