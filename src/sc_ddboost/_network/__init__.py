"""Whole networks: a linearised form of the full SCHiRM model, with a sparse prior, for every target at once."""
