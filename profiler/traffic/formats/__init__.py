"""The registry. A file belongs to the first format here that recognises it."""

from profiler.traffic.formats.base import Format
from profiler.traffic.formats.mooncake import MOONCAKE
from profiler.traffic.formats.trimtab import TRIMTAB

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        MOONCAKE,
        TRIMTAB,
    )
}
