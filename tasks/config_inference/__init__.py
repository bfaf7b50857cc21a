"""Config inference for `nightrec init`: from samples of unknown files to a proposed config."""
