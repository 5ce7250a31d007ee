"""How tensors and errors travel over HTTP. The server and the client share this code."""
