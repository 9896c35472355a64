import re
import runpy
import socket
import sys
from pathlib import Path

import pytest

import loopgrad as lg
from checks import assert_same, randn, run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_the_demo_learns_under_torchrun_from_compressed_activations(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    picture = tmp_path / "picture.png"
    printed = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node", 2),
        *("--master-addr", "127.0.0.1", "--master-port", port),
        *(EXAMPLES / "spherical_mnist.py", "--epochs", 1, "--device", "cpu", "--picture", picture),
        *("--saved", "int4"),
        GLOO_SOCKET_IFNAME="lo",
    )
    (accuracy,) = re.findall(r"accuracy: ([\d.]+)%", printed)
    assert float(accuracy) > 75
    assert "plain torch" in printed
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_the_demos_loop_is_the_same_layer():
    demo = runpy.run_path(EXAMPLES / "spherical_mnist.py")
    taps, x = lg.TapTable.sphere(6, 8), randn(4, 5, 6, 8)
    loop, layer = (
        kind(5, 2, taps, device=x.device) for kind in (demo["LoopTableConv"], lg.nn.TableConv2d)
    )
    loop.load_state_dict(layer.state_dict())
    assert_same(loop, layer, x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tiling_layer", "per_position_kernels", "keras_discriminator"])
def test_an_example_learns(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first / 2


@pytest.mark.slow
def test_mambas_losses_match(capsys, recwarn):
    runpy.run_path(EXAMPLES / "mamba.py")["main"]()
    printed = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"([\d.]+) compiled", printed))
    assert last < first / 2 and "The losses match" in printed
    assert not [str(w.message) for w in recwarn if w.category is lg.CompileWarning]


@pytest.mark.slow
def test_the_spiking_network_learns_at_changing_lengths(capsys):
    with lg.mode("auto"):
        runpy.run_path(str(EXAMPLES / "spiking_words.py"))["main"](epochs=1)
    plain, compiled = map(float, re.findall(r"accuracy ([\d.]+)%", capsys.readouterr().out))
    assert min(plain, compiled) > 80
    (row,) = [row for row in lg.report().rows if row.name == "Listener.forward"]
    assert row.compiled_calls > 50
