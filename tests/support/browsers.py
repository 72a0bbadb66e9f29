"""Chromium, with a note of everything that a page should never do."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import Page, expect, sync_playwright

CHROMIUM = shutil.which("chromium")
_QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
]

expect.set_options(timeout=120_000)


@contextmanager
def browsing(url: str, **options) -> Iterator[tuple[Page, list[str]]]:
    """Gives the page and its faults: console errors, exceptions, dialogs and requests to other hosts."""
    faults: list[str] = []

    def keep_at_home(route):
        faults.append(f"a request to {route.request.url}")
        route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM or "chromium", args=_QUIET)
        page = browser.new_page(base_url=url, locale="en-GB", **options)
        page.route(lambda to: to.startswith("http") and not to.startswith(f"{url}/"), keep_at_home)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("dialog", lambda dialog: (faults.append(f"a dialog: {dialog.message}"), dialog.dismiss()))
        yield page, faults
        browser.close()


def barriers(page: Page) -> list[str]:
    """axe's serious and critical findings in both themes, and a page that is wider than a phone."""
    found, size = [], page.viewport_size
    for scheme, width in (("dark", 375), ("light", size["width"])):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size(size | {"width": width})
        for own in Axe().run(page).response["violations"]:
            if own["impact"] in ("serious", "critical"):
                found.append(f"{scheme}: {own['id']} at {[node['html'][:100] for node in own['nodes']]}")
        if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
            found.append(f"it is wider than {width} pixels")
    return found
