"""Basics that know nothing of wheels or GPUs: file views, workers, sizes and limits."""
