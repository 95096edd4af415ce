"""What the readers of text formats build on: a file's characters, and the rules for CSV."""
