"""Sources that keep growing, for `--follow`."""
