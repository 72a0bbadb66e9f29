"""Where a service listens unless told otherwise."""

HOST = "127.0.0.1"
PORT = 8700
GATEWAY_PORT = 8701
