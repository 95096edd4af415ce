"""Send the code in the caller's memory to a worker, and tell whether two such shipments are the same.

`capture` decides what a function depends on. `pack` and `digest` both follow it, so what runs is what
was hashed.
"""
