"""Log messages and defaults that obey `scanpy.settings`.

Importing scanpy takes longer than a small fit, so it is put off while its settings must still have their defaults.
scanpy does not list its logging functions as public, so no other module imports them.
"""

import os
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple


class Settings(NamedTuple):
    """The settings of scanpy that the tools read, with its defaults."""

    verbosity: int = 1
    n_jobs: int = min(4, os.process_cpu_count() or 1)


def _is_scanpy_configurable() -> bool:
    """Test whether code, an environment variable or a `.env` file can have changed scanpy's settings."""
    return (
        "scanpy" in sys.modules
        or any(name.upper().startswith("SCANPY_") for name in os.environ)
        or any((directory / ".env").exists() for directory in (Path.cwd(), *Path.cwd().parents))
    )


def get_settings() -> Settings:
    """Return scanpy's current settings."""
    if not _is_scanpy_configurable():
        return Settings()
    from scanpy import settings

    return Settings(int(settings.verbosity), settings.n_jobs)


def info(message: str, *, time: datetime | None = None) -> datetime:
    """Log `message` at scanpy's `info` level, with the duration since any `time`. Return the current time."""
    if not _is_scanpy_configurable():
        return datetime.now(UTC)
    from scanpy import logging

    return logging.info(message, time=time)


def warning(message: str) -> None:
    """Log `message` at scanpy's `warning` level."""
    from scanpy import logging

    logging.warning(message)
