"""The image's health check: exits with 0 when the server in this container is ready."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

port = int(os.environ["PACKWELL_PORT"])
connection = HTTPConnection("127.0.0.1", port, timeout=4)
if os.environ.get("PACKWELL_TLS_CERT"):
    # The certificate is for the server's public name, and this request holds no secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    connection = HTTPSConnection("127.0.0.1", port, timeout=4, context=context)
connection.request("GET", "/v2/health/ready")
sys.exit(connection.getresponse().status != 200)
