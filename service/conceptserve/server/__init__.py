"""The server: a core that knows no transport, and thin transports over it."""
