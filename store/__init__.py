"""Settings, tables, leases and blobs."""
