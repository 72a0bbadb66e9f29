"""Changes of an endpoint's settings."""

from collections.abc import Sequence

from rich.console import Console

from api.cli.views.tables import print_table
from api.wording import setting_value
from deployer.history import SettingChange


def show_setting_changes(out: Console, changes: Sequence[SettingChange], title: str) -> None:
    print_table(
        out, [(c.setting, setting_value(c.before), "->", setting_value(c.after)) for c in changes], title
    )
