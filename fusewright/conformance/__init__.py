"""The cases that every backend must pass, as data, and what checks a backend against them."""
