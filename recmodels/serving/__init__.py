"""A trained release: its lists, explanations and files.

The modules are layered. `release` contains the fitted state, and the modules that query, write,
read and migrate it depend only on `Release`. `recommender` is the public API on top of them.
"""
