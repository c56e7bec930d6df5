import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("program", "kind", "ranks"),
    [
        *(("sharded_rank.py", "cpu", ranks) for ranks in (2, 3)),
        *(("mesh_rank.py", "cpu", ranks) for ranks in (2, 4)),
        ("transformers_rank.py", "cpu", 2),
        *(pytest.param(program, "cuda", 1, marks=pytest.mark.gpu) for program in ("sharded_rank.py", "mesh_rank.py")),
        pytest.param("sharded_rank.py", "cuda", 2, marks=pytest.mark.gpu),
        pytest.param("transformers_rank.py", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_ranks_match_the_unsharded_result(program, kind, ranks, tmp_path):
    """Real processes, on Gloo over loopback or on NCCL."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name(program), kind]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks), tmp_path / "store"], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
