"""How two specs differ, field by field."""

from pydantic import JsonValue

from deployer.history import SettingChange
from tuner.endpoints.allowances import shown_url
from tuner.schemas.spec import TuneSpec


def shown_spec(spec: TuneSpec) -> TuneSpec:
    """Without the paths of its webhooks, which may be secret."""
    return spec.model_copy(update={"webhooks": tuple(map(shown_url, spec.webhooks))})


def setting_changes(old: TuneSpec, new: TuneSpec) -> list[SettingChange]:
    """A webhook whose path alone has changed is listed, though the path is left out."""
    before, after = _entries(old), _entries(new)
    shown_before, shown_after = _entries(shown_spec(old)), _entries(shown_spec(new))
    return [
        SettingChange(setting=name, before=shown_before.get(name), after=shown_after.get(name))
        for name in after | before
        if before.get(name) != after.get(name)
    ]


def _entries(spec: TuneSpec) -> dict[str, JsonValue]:
    entries: dict[str, JsonValue] = {}
    for name, value in spec.model_dump(mode="json").items():
        if isinstance(value, dict):
            entries |= {f"{name}.{key}": entry for key, entry in value.items()}
        else:
            entries[name] = value
    return entries
