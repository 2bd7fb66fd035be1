"""Fusewright inside other libraries, and on the files that they write."""
