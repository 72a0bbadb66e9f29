"""Settings, read from `TRIMTAB_*` environment variables."""

from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from platformdirs import user_cache_path, user_data_path
from pydantic import BeforeValidator, Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from store.hours import checked_hours


def _split(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


Listed = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRIMTAB_", env_ignore_empty=True, hide_input_in_errors=True)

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

    idle_s: float = Field(default=10.0, ge=0)
    price_per_hour: float | None = Field(default=None, gt=0)
    hardware: str | None = Field(default=None, max_length=100)
    hours: str | None = None
    time_zone: ZoneInfo | None = None
    serves: bool = True
    advertise_host: str | None = None

    gateway_url: str | None = None
    webhook_secret: SecretStr | None = None
    allowed_urls: Listed = ()
    allowed_flags: Listed = ()
    allowed_paths: Listed = ()

    least_free_mib: int = Field(default=256, ge=0)
    keep_logs_days: float = Field(default=14, ge=0)
    keep_traffic_days: float = Field(default=7, ge=0)
    keep_models_days: float = Field(default=30, ge=0)
    log_limit_mib: float = Field(default=100, gt=0)
    models_limit_gib: float = Field(default=500, ge=0)

    _readable = field_validator("hours")(checked_hours)

    @field_validator("home", "cache")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().absolute()
