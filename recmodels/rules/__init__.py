"""The list rules: eligibility, reranking, filling short lists, and reasons."""
