import io

import pytest
import torch

import loopgrad as lg
from checks import TAPS, assert_same, randn


@pytest.mark.parametrize("bias", [True, False])
def test_table_conv_takes_a_conv2ds_weights_and_follows_to(bias):
    x = randn(2, 2, 4, 6, dtype=torch.float64)
    conv, layer = torch.nn.Conv2d(2, 5, 3, stride=3, bias=bias), lg.nn.TableConv2d(2, 5, TAPS, bias)
    layer.load_state_dict(conv.state_dict())
    assert list(layer.state_dict()) == ["weight", "bias"][: 1 + bias]
    assert_same(layer.to(x), lambda x: conv.to(x)(lg.expand_patches(x, TAPS)), x)
    assert layer.to("meta")(x.to("meta")).shape == (2, 5, 4, 6)


def test_table_conv_starts_as_a_conv2d_does():
    torch.manual_seed(1)
    layer = lg.nn.TableConv2d(2, 5, TAPS)
    torch.manual_seed(1)
    torch.testing.assert_close(layer.state_dict(), torch.nn.Conv2d(2, 5, 3).state_dict())


def test_a_whole_model_survives_torch_save():
    model = torch.nn.Sequential(
        lg.nn.TableConv2d(1, 6, TAPS), lg.nn.DepthToSpace([2, 3], "DCR"), lg.nn.SpaceToDepth(2)
    )
    x, file = torch.randn(1, 1, 4, 6), io.BytesIO()
    want = model(x)
    torch.save(model, file)
    file.seek(0)
    assert want.shape == (1, 4, 4, 9)
    assert torch.equal(torch.load(file, weights_only=False)(x), want)


def test_bad_settings_fail_at_construction():
    with pytest.raises(ValueError, match="`block` is 0"):
        lg.nn.DepthToSpace(0)
    with pytest.raises(ValueError, match="`order` is 'NCHW'"):
        lg.nn.SpaceToDepth(2, "NCHW")
    with pytest.raises(TypeError, match="`taps` is a int"):
        lg.nn.TableConv2d(1, 2, 3)
