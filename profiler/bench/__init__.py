"""The replay that trials use, against any OpenAI-compatible server."""
