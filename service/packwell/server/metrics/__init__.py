"""What the workers count, kept in memory that they share and exported for Prometheus."""
