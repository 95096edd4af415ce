"""What a worker does with a range of rows. Imports nothing that only the caller needs."""
