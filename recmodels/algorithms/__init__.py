"""The algorithms that the members wrap, also usable standalone on matrices or data frames."""
