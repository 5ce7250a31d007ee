"""Holds what both transports share: the limits on connections, and on the bytes that they hold."""
