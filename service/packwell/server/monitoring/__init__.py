"""Reports on a running server: metrics, traces, the request log and the console's figures."""
