"""The HTTP server of `qdequant serve`. It needs the extra `server`."""
