"""A request's checks and defaults, and its way from start to result."""
