"""What a gateway polls, and how it answers."""

from fastapi import APIRouter

from api.rest.context import Given
from deployer import routing
from deployer.routes import Acknowledgement, RouteTable

router = APIRouter(prefix="/routes", tags=["gateway"])


@router.get("")
def get_routes(context: Given) -> RouteTable:
    return routing.route_table(context.db)


@router.post("/ack", status_code=204)
def acknowledge_routes(ack: Acknowledgement, context: Given) -> None:
    routing.acknowledge(context.db, ack)
