"""Building one release for each date of a range."""
