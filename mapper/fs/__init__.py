"""Paths, and the one interface to disks and stores. `paths.fs_of` is the way in."""
