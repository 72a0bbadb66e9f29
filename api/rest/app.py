"""The routes, put together."""

from importlib.metadata import version

from fastapi import FastAPI

from api.keys import reveal
from api.rest import endpoints, problems, route_table, runs, uploads
from api.rest.admission import Admission
from api.rest.context import Context
from api.schemas import Health


def create_app(context: Context) -> FastAPI:
    # The interactive pages are off, since they would run scripts from a third party on this origin.
    app = FastAPI(
        title="Trimtab",
        version=version("trimtab"),
        responses=problems.DOCUMENTED,
        docs_url=None,
        redoc_url=None,
    )
    app.state.context = context
    app.add_middleware(Admission, key=reveal(context.settings.api_key))
    problems.answer_errors_as_problems(app)
    for router in (uploads.router, endpoints.router, runs.router, route_table.router):
        app.include_router(router, prefix="/api/v1")

    @app.get("/healthz", tags=["service"])
    async def get_health() -> Health:
        return Health()

    return app
