"""Indices, slices and trip counts that come from data."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import checks
import loopgrad as lg
from checks import assert_like_loop, strict
from vectorising import assert_vectorised, double, integers, is_compiled, notes


def messages(nodes, edges, weight):
    inbox, degree = torch.zeros_like(nodes), [0] * len(nodes)
    for sender, receiver in edges.tolist():
        inbox[receiver] = inbox[receiver] + torch.relu(weight @ (nodes[sender] - nodes[receiver]))
        degree[receiver] += 1
    for node in range(len(nodes)):
        if degree[node]:
            inbox[node] /= degree[node]
    return inbox


def crops(image, corners):
    return torch.stack([image[:, top : top + 3, left : left + 2] for top, left in corners])


def pastes(patches, corners):
    canvas = patches.new_zeros(2, 8, 8)
    for patch, (top, left) in zip(patches, corners.tolist(), strict=True):
        canvas[:, top : top + 3, left : left + 2] = patch
    return canvas


def two_writers(values, slots):
    out = values.new_ones(5, 3)
    for i in range(len(values)):
        if slots[i, 0] >= -2:
            out[int(slots[i, 0])] = values[i]
        out[slots[i, 1], 1:] = values[i, :2].sin()
    return out


def bilinear(image, points):
    def pixel(y, x):
        if not (0 <= y < image.shape[1] and 0 <= x < image.shape[2]):
            return 0.0
        return image[:, y, x]

    out = image.new_zeros(len(points), len(image))
    for n, (y, x) in enumerate(points):
        top, left = math.floor(y), math.floor(x)
        for p in (0, 1):
            for q in (0, 1):
                out[n] += (
                    (1 - abs(y - top - p)) * (1 - abs(x - left - q)) * pixel(top + p, left + q)
                )
    return out


def pack(tokens, scores):
    out, counts = torch.zeros_like(tokens), torch.zeros(len(tokens), device=tokens.device).long()
    for b in range(len(tokens)):
        n = 0
        for t in range(tokens.shape[1]):
            if scores[b, t] > 0:
                out[b, n] = tokens[b, t] * scores[b, t]
                n += 1
        counts[b] = n
    return out, counts


def route(tokens, experts):
    slots, used = tokens.new_zeros(3, 4, tokens.shape[1]), [0] * 3
    for t, expert in enumerate(experts.tolist()):
        if used[expert] < 4:
            slots[expert, used[expert]] = tokens[t]
            used[expert] += 1
    return slots


def repeat(frames, durations):
    out, at = frames.new_zeros(40, frames.shape[1]), 0
    for frame, duration in zip(frames, durations, strict=True):
        for _ in range(int(duration)):
            out[at] = frame
            at += 1
    return out


def sparse_product(values, columns, counts, x):
    starts, out = torch.cat([counts[:1] * 0, counts.cumsum(0)]), []
    for row in range(len(counts)):
        total = x.new_zeros(x.shape[1])
        for k in range(starts[row], starts[row + 1]):
            total = total + values[k] * x[columns[k]]
        out.append(total)
    return torch.stack(out)


def bags(table, words, lengths):
    out = table.new_zeros(len(words), table.shape[1])
    for b, length in enumerate(lengths):
        rows = table[words[b, :length]]
        out[b] = rows.mean(0) + (rows @ table[0]).softmax(0) @ rows + rows.max(0).values
    return out


def greatest(values, cells):
    out = values.new_full((4, values.shape[1]), -9.0)
    for value, cell in zip(values, cells, strict=True):
        out[cell] = torch.maximum(out[cell], value)
    return out


def echo(x, delays):
    y = x.clone()
    for t in range(len(x)):
        if t >= delays[t]:
            y[t] += 0.5 * y[t - delays[t]].tanh()
    return y


def climb(x, parents):
    out = torch.zeros_like(x)
    for start in range(len(x)):
        node = start
        while node > 0:
            out[start] += x[node]
            node = int(parents[node]) % node
    return out


def first_few(x):
    out = x.new_zeros(len(x))
    for b, row in enumerate(x):
        found = []
        for value in row:
            if value > 0:
                found.append(value.log())
                if len(found) == 3:
                    break
        if found:
            out[b] = torch.stack(found).mean()
    return out


def hashed(x, keys):
    table, weights = x.new_zeros(7), (0.5, 2.0, -1.0)
    for i in range(len(x)):
        a, b = keys[i].tolist()
        table[((a * 73856093) ^ (b << 3)) % 7] += x[i] * weights[abs(a) // 4]
    return table


CASES = {
    messages: lambda: (double(7, 4), integers(-7, 7, 20, 2), double(4, 4)),
    crops: lambda: (double(2, 8, 8), integers(0, 6, 9, 2)),
    pastes: lambda: (double(9, 2, 3, 2), integers(0, 6, 9, 2)),
    two_writers: lambda: (double(12, 3), integers(-5, 5, 12, 2)),
    bilinear: lambda: (double(3, 4, 5), (2 * double(30, 2) + 2).detach().requires_grad_()),
    pack: lambda: (double(5, 9, 2), double(5, 9)),
    route: lambda: (double(16, 2), integers(0, 3, 16)),
    repeat: lambda: (double(10, 2), integers(0, 5, 10)),
    sparse_product: lambda: (double(40), integers(0, 6, 40), integers(0, 6, 8), double(6, 2)),
    bags: lambda: (double(9, 3), integers(0, 9, 6, 12), integers(1, 13, 6)),
    greatest: lambda: (double(12, 2), integers(0, 4, 12)),
    echo: lambda: (double(20), integers(1, 5, 20)),
    climb: lambda: (double(12), integers(0, 99, 12)),
    first_few: lambda: (double(8, 6),),
    hashed: lambda: (double(20), integers(-9, 9, 20, 2)),
}


@pytest.mark.parametrize("loop", CASES)
def test_new_data_needs_no_new_trace(loop):
    assert_vectorised(loop, CASES[loop])


@pytest.mark.parametrize("loop", [messages, pastes, pack, bags, greatest])
def test_under_jit_and_vmap(loop):
    def loss(*args):
        out = op(*args)
        return ((out[0] if type(out) is tuple else out) ** 2).sum()

    samples = [
        [x.detach().float() if x.is_floating_point() else x for x in CASES[loop]()]
        for _ in range(2)
    ]
    op = loop
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        want = [torch.autograd.grad(loss(x[0].requires_grad_(), *x[1:]), x[0])[0] for x in samples]
    op = strict(loop)
    got = torch.vmap(torch.func.grad(loss))(
        *(torch.stack(x).detach() for x in zip(*samples, strict=True))
    )
    torch.testing.assert_close(got, torch.stack(want), rtol=1e-3, atol=1e-4)
    step = jax.jit(jax.grad(loss))
    for args, gradient in zip(samples, want, strict=True):
        got = step(*(jnp.asarray(x.numpy(force=True)) for x in args))
        np.testing.assert_allclose(got, gradient.cpu(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("loop", [messages, pastes, sparse_product])
def test_iterations_that_only_add_or_overwrite_need_no_scan(loop):
    assert "scan" not in notes(strict(loop), *CASES[loop]())


@pytest.mark.slow
@pytest.mark.parametrize("loop", [two_writers, bilinear, echo])
def test_second_derivatives_and_forward_mode(loop):
    op, args = strict(loop), CASES[loop]()
    assert torch.autograd.gradcheck(op, args, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(op, args, fast_mode=True)


@pytest.mark.parametrize("index", [7, -8, 2**32 + 1])
def test_an_index_out_of_range_is_named(index):
    op, (nodes, edges, weight) = strict(messages), CASES[messages]()
    op(nodes, edges, weight)
    edges[3, 1] = index
    with pytest.raises(IndexError, match=f"index {index} is out of bounds .* size 7"):
        op(nodes, edges, weight)
    with pytest.raises(IndexError):
        torch.vmap(op, (None, 0, None))(nodes, torch.stack([edges % 7, edges]), weight)


def test_under_jit_an_index_out_of_range_gives_nan_unless_it_can_be_read():
    op, image, corners = strict(two_writers), jnp.ones((6, 3)), jnp.ones((6, 2), int).at[0].set(5)
    value, gradient = jax.jit(jax.value_and_grad(lambda *args: op(*args).sum()))(image, corners)
    assert jnp.isnan(value) and jnp.isnan(gradient).any()
    with pytest.raises(IndexError):
        jax.jit(lambda x: op(x, corners))(image)


def test_a_slice_that_the_border_cuts_short_is_as_short_as_pythons():
    def sums(x, starts):
        return torch.stack([x[start : start + 3].sum() for start in starts])

    op, x = strict(sums), double(8)
    for starts in ([0, 1, 2, 3, 5], [0, 7, -2, -9, 12], [-8, -4, 2, 3, 5]):
        assert_like_loop(sums, x, torch.tensor(starts, device=checks.DEVICE), op=op)


@pytest.mark.parametrize(("value", "error"), [(math.nan, ValueError), (math.inf, OverflowError)])
def test_a_float_that_is_no_integer_raises_as_in_python(value, error):
    op, (image, points) = strict(bilinear), CASES[bilinear]()
    op(image, points)
    points.data[2, 0] = value
    with pytest.raises(error):
        op(image, points)


def test_a_loop_gets_more_room_when_new_data_outgrows_it():
    op, (values, columns, counts, x) = strict(sparse_product), CASES[sparse_product]()
    for longest in (1, 9, 30, 2):
        counts = torch.ones_like(counts)
        counts[3] = longest
        assert_like_loop(sparse_product, values, columns, counts, x, op=op)
        assert is_compiled(op)


def test_a_length_with_no_bound_is_refused_under_jit():
    with pytest.raises(lg.CompileError):
        jax.jit(strict(repeat))(jnp.ones((10, 2)), jnp.ones(10, int))


@pytest.mark.parametrize("test", ["z < d", "z <= d", "d < z", "not z >= d", "not d >= z"])
def test_the_nearest_point_wins_without_a_scan_and_ties_go_as_in_python(test):
    source = f"""
def render(depths, colours, cells):
    nearest, picture = depths.new_zeros(4), colours.new_zeros(2, 4)
    for z, colour, cell in zip(depths, colours, cells):
        d = nearest[cell]
        if cell != 1 and {test}:
            nearest[cell] = z
            picture[:, cell] = colour
    return nearest, picture
"""
    render = checks.run_source(source, {"__name__": "cell"})["render"]

    def draw():
        return double(24).detach().round().requires_grad_(), double(24, 2), integers(0, 4, 24)

    assert "scan" not in notes(assert_vectorised(render, draw), *draw())


def test_what_a_branch_skips_leaves_no_nan_in_a_gradient():
    def guarded(x, weight, cells):
        out = x.new_zeros(4, 3)
        for row, cell in zip(x, cells, strict=True):
            unit = weight @ (row / row.sum())
            if cell >= 0:
                out[cell] += unit.tanh()
        return out

    x, cells = double(10, 3), integers(0, 4, 10)
    x.data[2], x.data[5], cells[2], cells[5] = 0, math.nan, -1, -1
    assert_vectorised(guarded, lambda: (x, double(3, 3), cells))


def test_the_gradient_passes_through_numpy_only_if_asked():
    def histogram(x):
        values, counts = x.detach().cpu().numpy(), np.zeros(5)
        for value in values:
            counts[int(abs(value) * 2) % 5] += np.tanh(value)
        return torch.from_numpy(counts)

    x = double(20)
    with pytest.warns(UserWarning, match="gradient is cut"):
        assert not strict(histogram)(x).requires_grad
    op = strict(histogram, through_numpy=True)
    torch.testing.assert_close(op(x), histogram(x))
    torch.testing.assert_close(torch.autograd.grad(op(x).sum(), x)[0], 1 - x.tanh() ** 2)
    assert is_compiled(op)


def test_a_tensor_of_the_callers_is_written_to_and_returned():
    def pool(x, cells, out):
        for row, cell in zip(x, cells, strict=True):
            out[cell] += row
        return out

    op, x, cells = strict(pool), double(9, 2), integers(0, 4, 9)
    out = torch.ones_like(x[:4]).detach()
    assert op(x, cells, out) is out and is_compiled(op)
    checks.assert_same(lambda x: out, lambda x: pool(x, cells, torch.ones_like(out)), x)
    cells[4], out = 4, torch.ones_like(out)
    with pytest.raises(IndexError):
        op(x, cells, out)
    torch.testing.assert_close(out, pool(x[:4], cells[:4], torch.ones_like(out)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_depths_compete_without_a_scan(dtype):
    def nearest(depths, cells):
        best = depths.new_full((5,), 9.0)
        for z, cell in zip(depths, cells, strict=True):
            if z < best[cell]:
                best[cell] = z
        return best

    args = (integers(0, 4, 40).to(dtype) / 3).requires_grad_(), integers(0, 5, 40)
    op = strict(nearest)
    got, want = ((y, *torch.autograd.grad(y.sum(), args[0])) for y in (op(*args), nearest(*args)))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert is_compiled(op) and "scan" not in notes(op, *args)
