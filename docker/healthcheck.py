"""The image's health check: exits with 0 when the server in this container is ready."""

import os
import sys
from http.client import HTTPConnection

connection = HTTPConnection("127.0.0.1", int(os.environ["PACKWELL_PORT"]), timeout=4)
connection.request("GET", "/v2/health/ready")
sys.exit(connection.getresponse().status != 200)
