"""`python -P -m deployer.supervisor`, with its settings in `TRIMTAB_*`."""

import logging
from collections.abc import Callable

from deployer.launch import Launch
from deployer.logs import log_to
from deployer.processes import free_port
from deployer.recipe import Recipe
from deployer.supervisor.service import serve
from store.settings import Settings
from store.tables import Document


def main() -> None:
    log_to(logging.StreamHandler())
    settings = Settings()

    def prepare(recipe: Document, port: int, report: Callable[[str], None]) -> Launch:
        if (
            settings.advertise_host is None
            or settings.advertise_host == "127.0.0.1"
            or not settings.gateway_key
        ):
            return Recipe.model_validate(recipe).launch(settings, port=port, report=report)
        launch = Recipe.model_validate(recipe).launch(settings, port=(inner := free_port()), report=report)
        return launch.relayed(inner, settings.advertise_host, port, settings.gateway_key.get_secret_value())

    serve(settings, prepare)


if __name__ == "__main__":
    main()
