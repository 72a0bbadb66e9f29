"""The gateway's routes."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from deployer.access import refusal
from deployer.gateway.completions import Completions
from deployer.gateway.errors import GatewayError
from deployer.gateway.proxy import Proxy
from deployer.gateway.recorder import Recorder
from deployer.gateway.router import Router

MAX_BODY_BYTES = 64 * 1024 * 1024  # Room for a few images.


def create_app(
    router: Router, *, key: str | None, recorder: Recorder | None = None, max_body_bytes: int = MAX_BODY_BYTES
) -> web.Application:
    proxy = Proxy()
    complete = Completions(router, proxy, recorder, key).handle

    async def models(_: web.Request) -> web.Response:
        data = [
            {"id": name, "object": "model", "created": int(route.live_at), "owned_by": "trimtab"}
            for route in router.table.routes
            for name in (route.endpoint, *(f"{route.endpoint}:{adapter}" for adapter in route.adapters))
        ]
        return web.json_response({"object": "list", "data": data})

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    app = web.Application(
        middlewares=[shape_errors, admit(key, "/healthz")],
        client_max_size=max_body_bytes,
        # A client's disconnect then cancels its upstream request, also before the engine's headers.
        handler_args={"handler_cancellation": True},
    )
    app.cleanup_ctx.extend([proxy.running, recorder.running] if recorder else [proxy.running])
    app.router.add_post("/v1/chat/completions", complete)
    app.router.add_post("/v1/completions", complete)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/healthz", health)
    return app


@web.middleware
async def shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except GatewayError as error:
        return error.response()
    except web.RequestPayloadError:
        return GatewayError(400, "invalid_body", "The body does not match its stated encoding.").response()
    except web.HTTPError as error:
        code = error.reason.lower().replace(" ", "_")
        return GatewayError(error.status, code, f"{request.method} {request.path}: {error.text}").response()


def admit(key: str | None, open_path: str) -> Middleware:
    @web.middleware
    async def admitting(request: web.Request, handler: Handler) -> web.StreamResponse:
        headers = request.headers
        refused = refusal(
            host=headers.get("Host"),
            origin=headers.get("Origin"),
            authorization=headers.get("Authorization"),
            key=key,
        )
        if refused is None or (key and request.path == open_path):
            return await handler(request)
        status, reason = refused
        raise GatewayError(status, "invalid_api_key" if status == 401 else "forbidden", reason)

    return admitting
