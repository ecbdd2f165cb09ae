"""Models that the pool cannot serve, on their own `generate` and forward pass."""
