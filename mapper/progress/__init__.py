"""Show how far a job has come: a bar in a terminal or a notebook, and plain lines in a log."""
