"""The attention skeleton, for Hopper."""
