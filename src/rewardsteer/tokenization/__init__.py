"""Chat templates, encoding and decoding, and a reasoning model's thoughts."""
