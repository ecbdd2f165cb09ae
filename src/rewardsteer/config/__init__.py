"""One typed description of models, rewards and options, from flags, TOML, rows or HTTP bodies."""
