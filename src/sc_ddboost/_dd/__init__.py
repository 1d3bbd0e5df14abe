"""Numerics of differential distribution."""
