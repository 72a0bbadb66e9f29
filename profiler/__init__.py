"""What traffic and engines do: traces, replay, metrics and diagnosis."""
