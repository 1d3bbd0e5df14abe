"""Poisson-lognormal regression of one gene on a few others (SCHiRM), on plain arrays."""
