"""The `Dataset` that users hold, and the ways in and out of it."""
