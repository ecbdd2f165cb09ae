"""An OpenAI-compatible server. It needs the server extra."""
