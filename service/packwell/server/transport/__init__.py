"""What the transports share: limits on connections, and on the bytes that they hold."""
