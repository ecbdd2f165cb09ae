"""Compares methods, models and settings on the papers' benchmarks or on a user's own task."""
