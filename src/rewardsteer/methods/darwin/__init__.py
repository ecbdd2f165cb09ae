"""DARWIN, and the mutation of its instructions."""
