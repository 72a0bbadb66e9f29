"""Settings, read from `TRIMTAB_*` environment variables."""

from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path, user_data_path
from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRIMTAB_", env_ignore_empty=True)

    home: Path = Field(default_factory=lambda: user_data_path("trimtab"))
    cache: Path = Field(default_factory=lambda: user_cache_path("trimtab"))
    url: str | None = None
    database_url: SecretStr | None = None
    broker_url: SecretStr | None = None
    api_key: SecretStr | None = None
    gateway_key: SecretStr | None = None
    bench_key: SecretStr | None = None
    engines: Path | None = None
    llama_server: Path | None = None
    llama_build: Literal["auto", "compile", "conda-forge"] = "auto"
    lease_s: float = Field(default=20.0, gt=0)
    void_repeats: int = Field(default=2, ge=0)
    price_per_hour: float | None = Field(default=None, gt=0)

    @field_validator("home", "cache")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()
