import re
import socket
import sys
from pathlib import Path

import pytest

from checks import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_the_demo_learns_under_torchrun(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    picture = tmp_path / "picture.png"
    printed = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node", 2),
        *("--master-addr", "127.0.0.1", "--master-port", port),
        *(EXAMPLES / "spherical_mnist.py", "--epochs", 1, "--device", "cpu", "--picture", picture),
        GLOO_SOCKET_IFNAME="lo",
    )
    (accuracy,) = re.findall(r"accuracy: ([\d.]+)%", printed)
    assert float(accuracy) > 75
    assert "plain torch" in printed
    assert picture.read_bytes().startswith(b"\x89PNG")
