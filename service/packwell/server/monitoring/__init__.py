"""What the server tells of itself: metrics, traces, and the console's figures."""
