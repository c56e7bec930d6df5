"""Each example checks its own result, and says so in its exit status."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]


def run(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def test_attention():
    assert "largest error" in run(EXAMPLES / "attention.py")


@pytest.mark.downloads
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["alone", "torchrun"])
def test_fine_tuning_follows_the_stock_loss(launcher):
    assert "largest difference" in run(
        *launcher, EXAMPLES / "finetune_causal_lm.py", "--steps=3", "--batch=1", "--length=32"
    )


@pytest.mark.downloads
def test_distillation_follows_the_plain_loss():
    arguments = "--steps=2", "--batch=1", "--length=16", "--beta=0.5"
    assert "largest relative difference" in run(EXAMPLES / "distil_gpt2.py", *arguments)
