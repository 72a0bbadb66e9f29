"""The endpoints' stable, OpenAI-compatible URL. It runs as its own process and never opens the database."""
