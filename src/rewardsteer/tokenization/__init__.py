"""Chat templates, encoding and decoding, a reasoning model's thoughts, and tool calls."""
