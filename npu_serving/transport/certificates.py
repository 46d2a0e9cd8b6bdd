"""Builds a TLS context from PEM files."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from npu_serving.core.errors import bad_setup
from npu_serving.core.shortages import cannot_read

if TYPE_CHECKING:
    from ssl import SSLContext

# HTTP/2 is spoken only as gRPC. Its clients offer nothing else; browsers and curl offer both.
_PREFERRED_FIRST = ["http/1.1", "h2"]


@dataclass(frozen=True)
class ServerTls:
    """Names the server's certificate and key, and the authority for clients' certificates."""

    certificate: Path
    key: Path
    client_authority: Path | None = None
    """With it, every client must show a certificate that it signed."""

    @property
    def paths(self) -> tuple[Path | None, ...]:
        return self.certificate, self.key, self.client_authority

    def read(self) -> "SSLContext":
        import ssl

        for path in filter(None, self.paths):
            try:
                path.open().close()
            except OSError as error:
                raise cannot_read(path, error) from None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(_PREFERRED_FIRST)
        try:
            context.load_cert_chain(self.certificate, self.key, self._refuse_passphrase)
        except ssl.SSLError as error:
            why = (
                "the key is another's" if error.reason == "KEY_VALUES_MISMATCH" else "expected PEM"
            )
            message = f"cannot use the certificate {self.certificate} with {self.key}: {why}"
            raise bad_setup(message) from None
        if self.client_authority:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.client_authority)
            except ssl.SSLError:
                raise bad_setup(f"{self.client_authority} holds no PEM certificate") from None
        return context

    def _refuse_passphrase(self) -> NoReturn:
        """OpenSSL would wait for one at the terminal."""
        raise bad_setup(f"{self.key} has a passphrase; remove it with: openssl pkey -in FILE")
