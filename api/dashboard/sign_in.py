"""A browser gives the key once, and gets a cookie that stands for it."""

import hmac
import re
import time
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from fastapi.responses import RedirectResponse, Response
from starlette.requests import HTTPConnection

from api.dashboard.rendering import page
from api.keys import reveal
from api.rest.context import Given
from api.schemas import ACTOR_HEADER

PATH, COOKIE = "/sign-in", "trimtab"
_LASTS_S = 7 * 86400
_OWN_PAGE = re.compile(r"/(?:[\w-][\w./-]*)?", re.ASCII)

router = APIRouter(include_in_schema=False)


def is_signed_in(request: HTTPConnection, key: str) -> bool:
    """A change needs our header too. Another site's page can send the cookie, but not that."""
    cookie = request.cookies.get(COOKIE, "")
    until = cookie.partition(".")[0]
    return (
        hmac.compare_digest(cookie.encode(errors="replace"), _pass(key, until).encode(errors="replace"))
        and time.time() < int(until)
        and (request.scope["method"] in ("GET", "HEAD") or ACTOR_HEADER in request.headers)
    )


def _pass(key: str, until: str) -> str:
    signature = hmac.digest(key.encode(), f"dashboard until {until}".encode(errors="replace"), "sha256")
    return f"{until}.{signature.hex()}"


@router.get(PATH)
def ask_for_the_key(context: Given, to: str = "/") -> Response:
    return (
        page("sign_in.html", to=to, is_wrong=False)
        if context.settings.api_key
        else RedirectResponse("/", 303)
    )


@router.post(PATH)
async def sign_in(request: Request, context: Given) -> Response:
    form, key = (
        dict(parse_qsl((await request.body()).decode(errors="replace"))),
        reveal(context.settings.api_key),
    )
    to = form.get("to", "/")
    if not key or not hmac.compare_digest(form.get("key", "").strip().encode(), key.encode()):
        return page("sign_in.html", 401, to=to, is_wrong=True)
    response = RedirectResponse(to if _OWN_PAGE.fullmatch(to) else "/", 303)
    cookie, is_secure = _pass(key, str(int(time.time()) + _LASTS_S)), request.url.scheme == "https"
    response.set_cookie(COOKIE, cookie, _LASTS_S, httponly=True, secure=is_secure, samesite="lax")
    return response


@router.post("/sign-out", status_code=204)
def sign_out(response: Response) -> None:
    response.delete_cookie(COOKIE)
