"""Serves both transports over TLS: `contexts` loads the files, and `handshake` starts a client."""
