"""Steps in plain torch, for any device."""
