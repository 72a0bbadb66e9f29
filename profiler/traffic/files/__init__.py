"""Files as people save them, turned into records and typed columns. Nothing here knows a trace format."""
