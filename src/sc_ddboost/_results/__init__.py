"""Stored results: the only package that knows the keys in `.uns`."""
