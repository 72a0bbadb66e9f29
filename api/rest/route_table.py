"""What a gateway polls, and how it answers."""

from fastapi import APIRouter, Response

from api.rest.context import Given
from deployer import routing
from deployer.routes import HASH_KEY_HEADER, Acknowledgement, Batch, RouteTable
from profiler.traffic.masking import hashed
from store.home import hash_key
from tuner.live.records import store_batch

router = APIRouter(prefix="/routes", tags=["gateway"])


@router.get("")
def get_routes(context: Given, response: Response) -> RouteTable:
    # In a header, so that it is stored neither with the table nor in a gateway's copy.
    response.headers[HASH_KEY_HEADER] = hashed("gateways", hash_key(context.settings))
    return routing.route_table(context.db)


@router.post("/ack", status_code=204)
def acknowledge_routes(ack: Acknowledgement, context: Given) -> None:
    routing.acknowledge(context.db, ack)


@router.post("/records", status_code=204)
def take_records(batch: Batch, context: Given) -> None:
    store_batch(context.db, batch)
