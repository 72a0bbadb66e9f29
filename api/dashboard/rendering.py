"""Templates, and how values are shown in them. Everything is escaped unless a template says otherwise."""

from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from urllib.parse import quote

from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from api import sizing_words, wording
from profiler.slo import format_seconds

STATIC = Path(__file__).parent / "static"
# The chart library styles its drawings inline.
POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'self'"
)
_HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _moment(at: float) -> Markup:
    """The page's script turns it into the reader's time."""
    moment = datetime.fromtimestamp(at, UTC)
    return Markup('<time datetime="{}">{}</time>').format(
        moment.isoformat(timespec="seconds"), f"{moment:%Y-%m-%d %H:%M} UTC"
    )


@cache
def asset(name: str) -> Markup:
    return Markup((STATIC / name).read_text("utf-8"))


TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals["asset"] = asset
TEMPLATES.filters |= {
    "number": wording.number,
    "clock": wording.clock,
    "knob": wording.knob_value,
    "flag": wording.flag_value,
    "setting": wording.setting_value,
    "words": wording.words,
    "load": sizing_words.load_phrase,
    "fleet_rows": sizing_words.fleet_rows,
    "seconds": format_seconds,
    "moment": _moment,
    "times": lambda ratio: f"{ratio:.2f}\N{MULTIPLICATION SIGN}",
    "percent": lambda share: "-" if share is None else f"{100 * share:.1f}".removesuffix(".0") + "%",
    "dollars": lambda amount: f"${amount:,.0f}" if abs(amount) >= 100 else f"${amount:.2f}",
    "segment": lambda text: quote(text, safe=""),
}


def page(template: str, status: int = 200, **values: object) -> HTMLResponse:
    text = TEMPLATES.get_template(template).render(values)
    return HTMLResponse(text.encode(errors="replace"), status, _HEADERS)
