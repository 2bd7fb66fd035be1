"""The fusion rule of the row skeleton, which takes every statement that no other skeleton does."""
