"""Compute a * x + y on an NVIDIA GPU."""

from saxpy._native import run

__all__ = ["run"]
