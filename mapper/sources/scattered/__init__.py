"""Rows that lie far apart in Arrow files, read with `pread`.

To touch one value of a mapped file maps in 64 kB or more around it, which must then be given back. For rows
taken at random, that costs more than the row. A read of just its bytes costs neither time nor memory.
"""
