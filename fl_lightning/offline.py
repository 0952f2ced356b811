"""The one place that keeps Flower and Ray from calling home."""

import os
import secrets

_confined = False


def silence_telemetry() -> None:
    """Turn off telemetry and update checks. Must run before Flower or Ray is imported."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def confine_ray() -> None:
    """Make a local Ray listen on loopback only, behind a token that other users do not have.

    These do not suit a cluster, and Ray keeps some of them for the life of the process.
    """
    global _confined
    _confined = True
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        # Given no token, Ray would write one into the home directory.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def ray_is_confined() -> bool:
    return _confined
