"""The REST API, as the command line calls it."""

import os
import time
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from api.keys import bearer
from api.schemas import (
    ACTOR_HEADER,
    TOKEN_HEADER,
    Changed,
    EndpointView,
    Problem,
    RunEvent,
    Submitted,
    UpgradeRequest,
    Upload,
)
from api.service.home import Home
from deployer.access import is_loopback
from search_space.common.errors import BadInputError, ServiceError
from store.settings import Settings
from store.states import ENDED
from tuner.endpoints.dry_run import DryRun
from tuner.schemas.report import Progress, Report
from tuner.schemas.spec import TuneSpec

# Long enough for the service to profile a large upload.
TIMEOUT = httpx.Timeout(600, connect=10)
# A run's stream speaks every second, so a long silence is a dead connection.
STREAM_TIMEOUT = httpx.Timeout(60, connect=10)
RECONNECTS = 120


class NameBusyError(BadInputError):
    """The request does not fit the endpoint's state, such as an unfinished run with another spec."""


def http_client(url: str, headers: dict[str, str]) -> httpx.Client:
    """A proxy from the environment is never asked for this machine's loopback."""
    direct = is_loopback(httpx.URL(url).host)
    return httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT, trust_env=not direct)


class ApiClient:
    def __init__(self, url: str, settings: Settings) -> None:
        self.url = url
        token = Home(settings.home).token_for(url)
        actor = {ACTOR_HEADER: quote(os.environ.get("USER") or "command line", safe=" @")}
        self._http = http_client(
            url, bearer(settings.api_key) | actor | ({TOKEN_HEADER: token} if token else {})
        )

    def close(self) -> None:
        self._http.close()

    def is_up(self) -> bool:
        try:
            return self._http.get("/healthz", timeout=10).is_success
        except httpx.TransportError:
            return False

    def upload(self, route: str, source: Path) -> str:
        with source.open("rb") as file:
            return Upload.model_validate(self.call("POST", route, content=file)).id

    def submit(self, spec: TuneSpec, *, replace: bool) -> Submitted:
        answer = self.call(
            "POST", "endpoints", json=spec.model_dump(mode="json"), params={"replace": replace}
        )
        return Submitted.model_validate(answer)

    def dry_run(self, spec: TuneSpec, *, replace: bool) -> DryRun:
        answer = self.call("POST", "dry-runs", json=spec.model_dump(mode="json"), params={"replace": replace})
        return DryRun.model_validate(answer)

    def change(self, name: str, changes: dict[str, Any], *, dry_run: bool) -> Changed:
        body, query = to_jsonable_python(changes), {"dry_run": dry_run}
        return Changed.model_validate(self.call("PATCH", path("endpoints", name), json=body, params=query))

    def check_upgrade(self, name: str, request: UpgradeRequest, replace: bool) -> Submitted:
        route, body = path("endpoints", name, "upgrade-checks"), request.model_dump(mode="json")
        return Submitted.model_validate(self.call("POST", route, json=body, params={"replace": replace}))

    def endpoint(self, name: str) -> EndpointView:
        return EndpointView.model_validate(self.call("GET", path("endpoints", name)))

    def run_id(self, name_or_id: str) -> str:
        """An endpoint's name stands for its latest run."""
        try:
            latest = self.endpoint(name_or_id).run
        except BadInputError:
            return name_or_id
        return latest.id if latest else name_or_id

    def report(self, run_id: str) -> Report:
        return Report.model_validate(self.call("GET", path("runs", run_id, "report")))

    def follow(self, run_id: str, pause_s: float = 1.0) -> Iterator[RunEvent | Progress]:
        """Each event once, and progress every second, until the run ends. It outlasts a service's restart."""
        last_event, misses = 0, 0
        while misses < RECONNECTS:
            try:
                for news in self._stream(run_id, last_event):
                    misses = 0
                    yield news
                    if isinstance(news, RunEvent):
                        last_event = news.id
                    elif news.phase in ENDED:
                        return
            except (httpx.TransportError, ServiceError):
                pass
            misses += 1
            time.sleep(pause_s)
        raise ServiceError(f"the service at {self.url} went away. The same command resumes the run.")

    def _stream(self, run_id: str, after: int) -> Iterator[RunEvent | Progress]:
        route, headers = f"/api/v1/runs/{run_id}/events", {"Last-Event-ID": str(after)}
        with self._http.stream("GET", route, headers=headers, timeout=STREAM_TIMEOUT) as response:
            _raise_problem(response)
            kind = ""
            for line in _lines(response):
                field, _, value = line.partition(b": ")
                if field == b"event":
                    kind = value.decode()
                elif field == b"data":
                    yield (RunEvent if kind == "message" else Progress).model_validate_json(value)

    def items(self, route: str) -> Iterator[Any]:
        """Of every page of a list."""
        following: str | None = route
        while following:
            response = self.request("GET", following.removeprefix("/api/v1/"))
            yield from response.json()
            following = response.links.get("next", {}).get("url")

    def call(self, method: str, route: str, **options: Any) -> Any:
        return self.request(method, route, **options).json()

    def request(self, method: str, route: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, f"/api/v1/{route}", **options)
        except httpx.TransportError as error:
            raise ServiceError(f"cannot reach the service at {self.url}: {error}") from error
        _raise_problem(response)
        return response


def path(*parts: str) -> str:
    """A user's word stays one segment, even if it is `..`."""
    return "/".join(quote(part, safe="").replace(".", "%2E") or "%00" for part in parts)


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """httpx's own lines also end at Unicode's separators, which JSON may hold as they are."""
    unfinished = b""
    for chunk in response.iter_bytes():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        yield from lines


def _raise_problem(response: httpx.Response) -> None:
    if response.is_success:
        return
    try:
        detail = Problem.model_validate_json(response.read()).detail
    except ValidationError:
        raise ServiceError(
            f"{response.url} answered {response.status_code}, and not as Trimtab does"
        ) from None
    if response.status_code == HTTPStatus.CONFLICT:
        raise NameBusyError(detail)
    if response.status_code == HTTPStatus.UNAUTHORIZED:
        raise BadInputError("the service wants its key: set TRIMTAB_API_KEY to it")
    raise BadInputError(detail) if response.is_client_error else ServiceError(detail)
