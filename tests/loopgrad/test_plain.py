"""Every op's plain form: beside its kernel, under torch's transforms, and exported."""

import pytest
import torch

import loopgrad as lg
from checks import assert_same, doubles, import_or_skip, randn, run_python
from op_cases import OPS, TAPS

every_op = pytest.mark.parametrize("name", OPS)


class Model(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, *args):
        return self.op(*args)


def plain(op):
    def run(*args):
        with lg.mode("plain"):
            return op(*args)

    return run


def arguments(name, batch):
    _, shapes, batched, _ = OPS[name]
    return tuple(torch.randn((batch, *s[1:]) if i < batched else s) for i, s in enumerate(shapes))


def dynamic_batch(name):
    _, shapes, batched, _ = OPS[name]
    batch = torch.export.Dim("batch", min=2)
    return (tuple({0: batch} if i < batched else None for i in range(len(shapes))),)


@every_op
def test_agrees_with_the_kernel_and_uses_none(name):
    op, shapes, *_ = OPS[name]
    args = [randn(*shape) for shape in shapes]
    assert_same(plain(op), op, *args)
    with torch.profiler.profile() as profile:
        y = plain(op)(*args)
    assert not [event for event in profile.key_averages() if "loopgrad" in event.key]
    assert y.is_contiguous() and y.data_ptr() not in [x.data_ptr() for x in args]


@every_op
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_has_derivatives_of_two_orders_in_both_modes(name):
    op, args = plain(OPS[name].function), doubles(*OPS[name].shapes)
    options = {"fast_mode": True, "check_batched_grad": True, "nondet_tol": 1e-9}
    assert torch.autograd.gradcheck(op, args, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(op, args, **options)
    pairs = [torch.stack([x, 2 * x]) for x in args]
    torch.testing.assert_close(torch.vmap(op)(*pairs)[0], op(*args))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: lg.depth_to_space(x, 1),
        lambda x: lg.pixel_unshuffle(x, 1),
        lambda x: lg.channel_shuffle(x, 1),
        lambda x: lg.pad(x, (0, 0)),
        lambda x: lg.pad(x, (0, -1)),
        lambda x: lg.pad(x, (0, 0, 0, 0), "circular"),
        lambda x: lg.unfold(x, 1),
        lambda x: lg.split_tiles(x, (1, 4)),
    ],
)
def test_a_result_never_shares_its_inputs_memory(op):
    x = torch.ones(1, 1, 1, 4)
    plain(op)(x).zero_()
    assert x.all()


@every_op
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_exports_with_a_dynamic_batch(name, strict):
    model, args = Model(OPS[name].function), arguments(name, 7)
    program = torch.export.export(
        model, arguments(name, 5), dynamic_shapes=dynamic_batch(name), strict=strict
    )
    assert "ops.loopgrad" not in program.graph_module.code
    torch.testing.assert_close(program.module()(*args), plain(model)(*args))


@every_op
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_jit_trace_with_a_dynamic_batch(name):
    model, args = Model(OPS[name].function), arguments(name, 7)
    traced = torch.jit.trace(model, arguments(name, 5))
    torch.testing.assert_close(traced(*args), plain(model)(*args))


@pytest.mark.slow
@every_op
def test_onnx_with_a_dynamic_batch(name, tmp_path):
    onnxruntime = import_or_skip("onnxruntime")
    model, args, file = Model(OPS[name].function).eval(), arguments(name, 7), tmp_path / "op.onnx"
    torch.onnx.export(model, arguments(name, 5), file, dynamic_shapes=dynamic_batch(name))
    session = onnxruntime.InferenceSession(file)
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), args, strict=True)}
    (got,) = session.run(None, feeds)
    torch.testing.assert_close(torch.from_numpy(got), plain(model)(*args), rtol=1e-4, atol=1e-4)


def flow(x):
    volume = lg.correlation(x, x.flip(3), 1)
    x = lg.deform_conv2d(x, volume[:, :2], x.new_ones(4, 2, 1, 1))
    x = lg.local_conv(x, volume.flatten(2).mT.unflatten(2, (3, 3)))
    x = lg.grid_sample(x, volume[:, :2].movedim(1, -1))
    return lg.pixel_shuffle(lg.pad(x, (1, 1, 1, 1), "reflect"), 2)


@pytest.mark.slow
def test_inductor_gives_the_same_gradients_where_it_tiles_its_loops():
    def op(x, offset, mask, weight):
        return lg.deform_conv2d(x, offset, weight, padding=1, mask=mask)

    torch.compiler.reset()
    shapes = (2, 64, 32, 32), (2, 18, 32, 32), (2, 9, 32, 32), (8, 64, 3, 3)
    assert_same(plain(torch.compile(op)), plain(op), *(randn(*s) for s in shapes), tol=1e-3)


def test_an_images_sizes_may_be_dynamic_too():
    sizes = ((dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),),)
    program = torch.export.export(Model(flow), (torch.randn(3, 2, 6, 7),), dynamic_shapes=sizes)
    x = torch.randn(2, 2, 9, 5)
    torch.testing.assert_close(program.module()(x), plain(flow)(x))


@pytest.mark.parametrize(
    "op", [lambda x: lg.table_max_pool(x, TAPS), lambda x: lg.split_tiles(x, 3)]
)
def test_an_exported_table_refuses_other_sizes(op):
    sizes = (({2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO},),)
    program = torch.export.export(Model(op), (torch.randn(2, 2, 4, 6),), dynamic_shapes=sizes)
    with pytest.raises((AssertionError, RuntimeError)):
        program.module()(torch.randn(2, 2, 6, 4))


@pytest.mark.filterwarnings("ignore")
def test_an_index_that_is_an_input_stays_one():
    x, first, second = torch.randn(1, 2, 6), torch.tensor([0, 1]), torch.tensor([5, 2])
    module = torch.export.export(Model(lg.remap), (x, first)).module()
    torch.testing.assert_close(module(x, second), x[:, :, second])
    if hasattr(torch.jit, "trace"):
        traced = torch.jit.trace(Model(lg.remap), (x, first))
        torch.testing.assert_close(traced(x, second), x[:, :, second])


@pytest.mark.slow
def test_an_aot_inductor_package_runs_without_loopgrad_or_jax(tmp_path):
    sizes, x = (({0: torch.export.Dim.DYNAMIC},),), torch.randn(5, 2, 6, 7)
    program = torch.export.export(Model(flow), (torch.randn(3, 2, 6, 7),), dynamic_shapes=sizes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "flow.pt2"))
    torch.save((x, plain(flow)(x)), tmp_path / "case.pt")
    script = """
        import sys
        sys.modules.update(jax=None, loopgrad=None)
        import torch, torch._inductor.codecache
        x, y = torch.load(f"{sys.argv[1]}/case.pt")
        model = torch._inductor.aoti_load_package(f"{sys.argv[1]}/flow.pt2")
        torch.testing.assert_close(model(x), y, rtol=1e-3, atol=1e-3)
        print("same")
    """
    assert "same" in run_python("-c", script, tmp_path)
