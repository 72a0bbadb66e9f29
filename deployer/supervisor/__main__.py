"""`python -P -m deployer.supervisor`, with its settings in `TRIMTAB_*`."""

import logging
from collections.abc import Callable

from deployer.launch import Launch
from deployer.recipe import Recipe
from deployer.supervisor.service import serve
from store.settings import Settings
from store.tables import Document


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("alembic").setLevel(logging.WARNING)
    settings = Settings()

    def prepare(recipe: Document, port: int, report: Callable[[str], None]) -> Launch:
        return Recipe.model_validate(recipe).launch(settings, port=port, report=report)

    serve(settings, prepare)


if __name__ == "__main__":
    main()
