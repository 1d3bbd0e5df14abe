"""Chunked access to count matrices, task execution and numerical primitives."""

from pathlib import Path

from .kernel_cache import register_cache_locator

register_cache_locator(Path(__file__).parents[1])
