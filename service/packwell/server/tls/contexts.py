"""Loads a server's certificate and key, and says what is wrong with files that cannot be used."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from packwell.errors import InvalidParameter
from packwell.server.settings import Settings

_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20"  # HTTP/2 forbids TLS 1.2's older ones (RFC 9113, 9.2.2).
# OpenSSL gives the second reason when the key is not even of the certificate's algorithm.
_MISMATCHES = ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")


class TlsContexts(NamedTuple):
    """Holds a context for each port, since each offers its own protocol by ALPN."""

    http: ssl.SSLContext
    grpc: ssl.SSLContext


def load_contexts(settings: Settings) -> TlsContexts | None:
    """Return the contexts, or None without TLS. Raise `InvalidParameter` for an unusable file."""
    cert, key = settings.tls_cert, settings.tls_key
    if cert is None or key is None:
        return None
    _check_pem("--tls-cert", cert, "certificate")
    _check_pem("--tls-key", key, "private key")
    return TlsContexts(_context(cert, key, "http/1.1"), _context(cert, key, "h2"))


def _check_pem(flag: str, path: Path, label: str) -> None:
    """Raise unless a file holds a PEM block with this label. OpenSSL's errors name no file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InvalidParameter(f"cannot read {flag} {path}: {error.strerror}") from None
    if f"{label.upper()}-----".encode() not in content:
        raise InvalidParameter(f"{flag} {path} holds no {label} in PEM format")


def _context(cert: Path, key: Path, protocol: str) -> ssl.SSLContext:
    """Return a server's context that offers `protocol`."""

    def refuse_to_prompt() -> NoReturn:
        raise InvalidParameter(f"--tls-key {key} is encrypted; decrypt it with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION  # No timeout would cover a second handshake.
    context.set_ciphers(_CIPHERS)
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(cert, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in _MISMATCHES:
            message = f"--tls-key {key} does not match the first certificate in --tls-cert {cert}"
        else:
            reason = error.reason.lower().replace("_", " ") if error.reason else "damaged PEM"
            message = f"cannot use --tls-cert {cert} with --tls-key {key}: {reason}"
        raise InvalidParameter(message) from None
    return context
