"""The ATen ops that torch picks for CUDA tensors, and for which a CPU has no kernel."""

import torch


def _biased(x, bias):
    return x if bias is None else x + bias


def _lstm_cell(of_input, of_state, c, input_bias=None, state_bias=None):
    i, f, g, o = (_biased(of_input, input_bias) + _biased(of_state, state_bias)).chunk(4, 1)
    i, f, g, o = gates = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, torch.cat(gates, 1)


def _lstm_cell_backward(dh, dc, old_c, c, gates, has_bias):
    i, f, g, o = gates.chunk(4, 1)
    dh = torch.zeros_like(c) if dh is None else dh
    dc = _biased(dh * o * (1 - c.tanh() ** 2), dc)
    slopes = [dc * g * i * (1 - i), dc * old_c * f * (1 - f), dc * i * (1 - g * g)]
    slopes = torch.cat([*slopes, dh * c.tanh() * o * (1 - o)], 1)
    return slopes, dc * f, slopes.sum(0)


def _gru_cell(of_input, of_state, h, input_bias=None, state_bias=None):
    r, z, n = _biased(of_input, input_bias).chunk(3, 1)
    hr, hz, hn = _biased(of_state, state_bias).chunk(3, 1)
    r, z = (r + hr).sigmoid(), (z + hz).sigmoid()
    n = (n + r * hn).tanh()
    return n + z * (h - n), torch.cat([r, z, n, h, hn], 1)


def _gru_cell_backward(dh, kept, has_bias):
    r, z, n, h, hn = kept.chunk(5, 1)
    dn = dh * (1 - z) * (1 - n * n)
    both = [dn * hn * r * (1 - r), dh * (h - n) * z * (1 - z)]
    of_input, of_state = torch.cat([*both, dn], 1), torch.cat([*both, dn * r], 1)
    return of_input, of_state, dh * z, of_input.sum(0), of_state.sum(0)


def _rms_norm(x, shape, weight=None, eps=None):
    wide, dims = x.to(torch.promote_types(x.dtype, torch.float32)), [*range(-len(shape), 0)]
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (wide.square().mean(dims, keepdim=True) + eps).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype), scale


def _rms_norm_backward(dy, x, shape, scale, weight, wanted):
    normed, dnormed = x * scale, dy * (1 if weight is None else weight)
    along = (dnormed * normed).mean([*range(-len(shape), 0)], keepdim=True)
    return ((dnormed - normed * along) * scale).to(x.dtype), (dy * normed).sum_to_size(shape)


def install():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_thnn_fused_lstm_cell", _lstm_cell, "CUDA")
    library.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_cell_backward, "CUDA")
    library.impl("_thnn_fused_gru_cell", _gru_cell, "CUDA")
    library.impl("_thnn_fused_gru_cell_backward", _gru_cell_backward, "CUDA")
    library.impl("_fused_rms_norm", _rms_norm, "CUDA")
    library.impl("_fused_rms_norm_backward", _rms_norm_backward, "CUDA")
    return library
