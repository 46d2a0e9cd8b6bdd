"""A private certificate authority, and what it signs."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder, name="authority"):
        self._folder, self._name, self._key = folder, name, _new_key()
        is_authority = x509.BasicConstraints(ca=True, path_length=None)
        self.file = self._sign(name, self._key, is_authority)

    def issue(self, name, passphrase=None):
        """The paths of a certificate for 127.0.0.1, and of its key."""
        key, path = _new_key(), self._folder / f"{name}.key"
        lock = serialization.BestAvailableEncryption(passphrase) if passphrase else None
        form = serialization.PrivateFormat.PKCS8
        path.write_bytes(key.private_bytes(_PEM, form, lock or serialization.NoEncryption()))
        loopback = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        return self._sign(name, key, x509.SubjectAlternativeName([loopback])), path

    def _sign(self, name, key, extension):
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(1)
        certificate = (
            x509.CertificateBuilder(_named(self._name), _named(name), key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - day)
            .not_valid_after(now + day)
            .add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
        )
        (path := self._folder / f"{name}.pem").write_bytes(certificate.public_bytes(_PEM))
        return path


def _new_key():
    return ec.generate_private_key(ec.SECP256R1())


def _named(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
