"""The papers' algorithms. They import no torch and know nothing of caches or batches."""
