"""The token filters that make an answer follow a schema, a grammar, a pattern or a list of labels."""
