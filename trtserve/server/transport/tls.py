"""Load and check the server's TLS certificate and key, and the client CA for mutual TLS."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from trtserve.core.errors import InputError
from trtserve.core.option_names import option
from trtserve.protocol.auth import read_pem
from trtserve.server.options import ServerOptions


@dataclass(frozen=True)
class TlsConfig:
    certificates: bytes
    key: bytes
    client_authorities: bytes | None
    for_grpc: ssl.SSLContext
    for_http: ssl.SSLContext


def load_tls(options: ServerOptions) -> TlsConfig | None:
    certificates, key, authorities = options.tls_cert, options.tls_key, options.tls_client_ca
    if certificates is None and key is None and authorities is None:
        return None
    if certificates is None or key is None:
        both = f"both {option('tls_cert')} and {option('tls_key')}"
        raise InputError(f"{'TLS' if certificates or key else option('tls_client_ca')} needs {both}: give both files")
    contents = read_pem(certificates), read_pem(key), read_pem(authorities) if authorities else None
    return TlsConfig(
        *contents, *(_context(certificates, key, authorities, protocol) for protocol in ("h2", "http/1.1"))
    )


def _context(certificates: Path, key: Path, authorities: Path | None, protocol: str) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:
        raise InputError(f"{key} is encrypted: decrypt it with `openssl pkey -in {key} -out plain.pem`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(certificates, key, refuse_password)
    except ssl.SSLError as error:
        why = "they do not belong together" if error.reason == "KEY_VALUES_MISMATCH" else "one is not valid PEM"
        raise InputError(
            f"cannot use {certificates} and {key} for TLS, because {why}: give a certificate and its key in PEM format"
        ) from None
    if authorities is not None:
        try:
            context.load_verify_locations(authorities)
        except ssl.SSLError:
            raise InputError(
                f"{authorities} holds no certificate: give {option('tls_client_ca')} a CA certificate in PEM format"
            ) from None
        context.verify_mode = ssl.CERT_REQUIRED
    return context
