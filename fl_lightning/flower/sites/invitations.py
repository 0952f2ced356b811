"""The server's certificate, and for each site an invitation: all that it needs to join.

The server keeps only the public half of each site's key. No torch or Flower here.
"""

import json
import socket
import tomllib
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fl_lightning.errors import InputError
from fl_lightning.runs.layout import PUBLIC_KEYS, SITES, replacing

INVITATIONS = "invitations"
IDENTITY = Path(SITES, "server.pem")
_FORMAT = 1
_LARGEST_INVITATION = 2**16
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Invitation:
    site: int
    address: str
    certificate: str
    key: str

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.expanduser().open(encoding="utf-8-sig") as file:
                entries = tomllib.loads(file.read(_LARGEST_INVITATION))
            if (version := entries.pop("format")) != _FORMAT:
                raise InputError(f"{path} has format {version}; install the server's fl-lightning")
            invitation = cls(**entries)
            x509.load_pem_x509_certificate(invitation.certificate.encode())
            serialization.load_pem_private_key(invitation.key.encode(), None)
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(
                f"{path} is not a whole invitation; `fl-lightning serve` writes them into "
                f"{INVITATIONS}/"
            ) from None
        return invitation


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"{address} is not HOST:PORT, such as server.example.org:9092")


def listen(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"cannot listen on {address}: {error.strerror}. If the sites reach this machine under "
            f"an address that is not its own, add --listen 0.0.0.0:{port}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def invite(run: Path, sites: int, address: str) -> list[str]:
    """Write the invitations, unless the run has done so before. Return the sites' public keys."""
    if (run / PUBLIC_KEYS).exists():
        keys = list(json.loads((run / PUBLIC_KEYS).read_bytes()))
        if len(keys) != sites:
            raise InputError(
                f"data.clients = {sites}: {run} has invited {len(keys)} sites; give another --out"
            )
        return keys
    host, port = split_address(address)
    if host in ("0.0.0.0", "::"):  # which no other machine can call
        address = f"{socket.gethostname()}:{port}"
    own, *others = (ec.generate_private_key(ec.SECP256R1()) for _ in range(1 + sites))
    certificate = _certificate(own)
    _write_private(run / IDENTITY, certificate + _private_text(own))
    for site, key in enumerate(others):
        invitation = Invitation(site, address, certificate, _private_text(key))
        text = tomli_w.dumps({"format": _FORMAT, **asdict(invitation)}, multiline_strings=True)
        heading = (
            "# Whoever has this file can join as this site. Send it as you would a password.\n"
        )
        _write_private(run / INVITATIONS / f"site-{site}.toml", heading + text)
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    keys = [key.public_key().public_bytes(_PEM, form).decode() for key in others]
    _write_private(run / PUBLIC_KEYS, json.dumps(keys))
    return keys


def _certificate(key: ec.EllipticCurvePrivateKey) -> str:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fl-lightning")])
    start = datetime.now(UTC) - timedelta(days=1)
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), start, start + timedelta(3650)
    )
    return builder.sign(key, hashes.SHA256()).public_bytes(_PEM).decode()


def _private_text(key: ec.EllipticCurvePrivateKey) -> str:
    form = serialization.PrivateFormat.PKCS8
    return key.private_bytes(_PEM, form, serialization.NoEncryption()).decode()


def _write_private(path: Path, text: str) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.parent.chmod(0o700)
    with replacing(path) as file:
        Path(file.name).chmod(0o600)
        file.write(text.encode())
