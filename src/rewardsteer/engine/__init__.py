"""Runs transformers models over a shared pool of keys and values."""
