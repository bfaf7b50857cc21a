"""GCFM: the graph-convolved factorization machine."""
