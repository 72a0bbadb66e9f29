"""The folder in which a service keeps its state."""

from pathlib import Path

from store.settings import Settings


def create_home(settings: Settings) -> Path:
    """A new home is private, since it holds prompts. One that exists keeps its owner's choice."""
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    return settings.home
