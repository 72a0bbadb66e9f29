"""Playing traffic against an OpenAI-compatible server."""
