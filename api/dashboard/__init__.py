"""The dashboard. Pages are rendered here, and change things only through the REST API."""
