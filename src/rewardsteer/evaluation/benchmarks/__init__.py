"""The papers' benchmarks: their prompts and their scores."""
