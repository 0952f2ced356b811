"""What we ask of Ray on other machines, held to Ray's own checks. No Ray is started."""

import sys
import tempfile

import pytest

from fl_lightning.engines import ray_private, ray_session

GB = 10**9


@pytest.mark.parametrize(
    ("platform", "shared", "memory", "wanted", "allowed"),
    [
        ("darwin", 0, 64 * GB, 3 * GB, 2 * 2**30),
        ("linux", 64 * 2**20, 64 * GB, 11 * GB, 10 * GB),
        ("linux", 20 * GB, 64 * GB, 30 * GB, 19 * GB),
        ("linux", 20 * GB, 4 * GB, 5 * GB, 2 * GB),
        ("win32", 0, 4 * GB, 5 * GB, 2 * GB),
    ],
)
def test_an_object_store_that_ray_refuses_is_cut_to_one_that_it_takes(
    platform, shared, memory, wanted, allowed, tmp_path, monkeypatch
):
    from ray._private.services import determine_plasma_store_config

    monkeypatch.setattr("ray._private.utils.get_shared_memory_bytes", lambda: shared)
    monkeypatch.setattr("ray._private.utils.estimate_available_memory", lambda: memory)
    monkeypatch.setattr("ray._common.utils.get_system_memory", lambda: memory)
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(ValueError, match="object store"):
        determine_plasma_store_config(wanted, str(tmp_path))
    assert ray_private.allowed_store_bytes(wanted) == allowed
    determine_plasma_store_config(allowed, str(tmp_path))
    assert ray_private.allowed_store_bytes(GB) == GB


@pytest.mark.parametrize(
    ("platform", "length", "is_kept"),
    [
        ("linux", 31, True),
        ("linux", 32, False),
        ("darwin", 27, True),
        ("darwin", 28, False),
        ("win32", 200, True),
    ],
)
def test_the_temporary_folder_is_left_only_where_sockets_would_not_fit(
    platform, length, is_kept, monkeypatch
):
    from ray._private.utils import validate_socket_filepath

    usual = "/".ljust(length, "t")
    monkeypatch.setattr(tempfile, "tempdir", usual)
    monkeypatch.setattr(sys, "platform", platform)
    root = ray_session._temporary_root()
    assert root == (usual if is_kept else "/tmp")
    session = "session_2026-12-26_12-53-53_123456_4194304"
    validate_socket_filepath(f"{root}/fl-abcdefgh/{session}/sockets/plasma_store")
