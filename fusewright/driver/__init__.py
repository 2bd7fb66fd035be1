"""Strings the layers together: trace, run the passes, emit, build, launch."""
