"""Continue and score token sequences: on the pool, or on stock transformers."""
