import os
import re
import subprocess
import sys

import pytest

from benchmarks.gpu_check.timing import Cost
from fl_lightning.settings.reader import read_config
from tests.jobs import REPOSITORY


def gpu_check(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )


def test_a_round_is_projected_from_its_steps_and_its_test_pass():
    cost = Cost(step=0.1, fixed=2, bare_step=0.05, test_example=0.001)
    # 5,000 examples a client make 79 batches of 64, three times over. The test set has 10,000.
    assert cost.round_seconds(read_config("fedbif/cifar10")) == pytest.approx(2 + 23.7 + 10)


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    done = gpu_check("--out", tmp_path / "report.md")
    assert done.returncode == 1
    assert "needs a GPU, but torch sees none" in done.stderr
    assert not (tmp_path / "report.md").exists()


@pytest.mark.slow
def test_the_rehearsal_checks_each_family_and_projects_each_sweep(tmp_path):
    done = gpu_check("--simulated", "--tests", "decodes", "--out", tmp_path / "report.md")
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, report
    assert "4 passed" in report
    assert report.count("| yes | yes |") == 6
    assert len(re.findall(r"^\| \d+ × \d+ .* yes \|$", report, re.M)) == 2
    assert len(re.findall(r"\| (fedbif|heterosfl)/(cifar|svhn)", report)) == 9
    assert sum(map(int, re.findall(r"^\| heterosfl/\S+ \| (\d+) \| \S+ \|$", report, re.M))) == 680
