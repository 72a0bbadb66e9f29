"""A step that is repeated in the background, whatever goes wrong in it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


@contextmanager
def sweeping(step: Callable[[], object], every_s: float = 1.0) -> Iterator[None]:
    closing = threading.Event()

    def sweep() -> None:
        last_failure = None
        while not closing.is_set():
            try:
                step()
                last_failure = None
            except Exception as error:  # A database or a broker that is down now may come back.
                if repr(error) != last_failure:
                    logger.exception("the sweep failed, and is tried again every %g s", every_s)
                last_failure = repr(error)
            closing.wait(every_s)

    thread = threading.Thread(target=sweep, name="sweeper", daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join(timeout=5)  # A step may hang on a broker that is away.
