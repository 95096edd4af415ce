"""The formats of input files, one module each."""
