"""Keys as they are sent."""

from pydantic import SecretStr


def reveal(key: SecretStr | None) -> str | None:
    return key.get_secret_value() if key else None


def bearer(key: SecretStr | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {reveal(key)}"} if key else {}
