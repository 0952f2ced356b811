import tempfile

import pytest


@pytest.fixture(autouse=True)
def _nodes_keep_their_files_here(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
