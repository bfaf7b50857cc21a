"""Loading the stored events and tables, and splitting them into folds."""
