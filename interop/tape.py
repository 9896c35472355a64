"""`from_tensorflow`: a TensorFlow model or function as a torch op, by TensorFlow's own tape."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from loopgrad.interop.bridge.arguments import common_device
from loopgrad.interop.bridge.op import is_transformed
from loopgrad.interop.foreign import first_order
from loopgrad.interop.foreign.split import Split
from loopgrad.interop.naming import name_of, public

_CUT = (
    "The gradient is cut inside it: by `predict`, `.numpy()`, `tf.stop_gradient` or an op that "
    "has none. Call a Keras model as `model(x)`."
)


@public
def from_tensorflow(model: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Keras model or a TensorFlow function take torch tensors, and pass their gradients.

    Each call reads the weights as they are then. They get no gradient from torch: train them in
    TensorFlow. Arguments that are not tensors, such as `training=True`, pass through.
    """
    if not callable(model):
        raise TypeError(
            f"`model` is a {type(model).__name__}. Pass a Keras model or a TensorFlow function."
        )
    _tensorflow()
    return _TensorFlowOp(model)


def _tensorflow() -> Any:
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or it takes the whole GPU
    try:
        import tensorflow
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "lg.from_tensorflow needs TensorFlow. Install it with `pip install tensorflow`, or "
            "with loopgrad's `tensorflow` extra."
        ) from error
    return tensorflow


class _TensorFlowOp:
    """A class, because a closure could not be pickled. Released pickles name it in this module."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        call = _TapedCall(self._model, args, kwargs)
        inputs = call.split.inputs(args, kwargs)
        if not inputs:
            return self._model(*args, **kwargs)
        first_order.check_inputs(call.name, dict(zip(call.split.names, inputs, strict=True)))
        is_taped = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        run = functools.partial(call.run, is_taped or is_transformed())
        outputs = first_order.apply(call.name, run, inputs)
        return _tensorflow().nest.pack_sequence_as(call.results, outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_tensorflow, (self._model,)

    def __repr__(self) -> str:
        return f"from_tensorflow({name_of(self._model)})"


class _TapedCall:
    """The model with every argument but the tensors filled in."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.name, self._model = f"lg.from_tensorflow({name_of(model)})", model
        self.split = Split(getattr(model, "call", model), args, kwargs, _is_array)
        self.results: Any = None

    def run(
        self, is_taped: bool, tensors: Sequence[Tensor]
    ) -> tuple[list[Tensor], first_order.Pullback]:
        tf, device = _tensorflow(), common_device(list(tensors))
        inputs, devices = list(map(_to_tensorflow, tensors)), [x.device for x in tensors]
        watched = {i: x for i, x in enumerate(inputs) if is_taped and x.dtype.is_floating}
        args, kwargs = self.split.joined(inputs, self.split.constants)
        # The tape of this very pass is kept, so backward sees its dropout masks and its weights.
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(watched)
            result = self._model(*args, **kwargs)
            outputs = [self._checked(y) for y in tf.nest.flatten(result)]
        self.results = tf.nest.map_structure(lambda _: None, result)

        def through(output: int, cotangent: Any) -> dict[int, Any]:
            gradients = tape.gradient(outputs[output], watched, cotangent)
            return {i: tf.convert_to_tensor(g) for i, g in gradients.items() if g is not None}

        def pullback(cotangents: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Any]:
            # One output at a time, or a sound one would hide another that is cut.
            # The copies are torch's memory, and must outlive the kernels that TensorFlow queues.
            copies = {j: _to_tensorflow(g) for j, g in enumerate(cotangents) if g is not None}
            parts = [through(j, copy) for j, copy in copies.items()]
            if not all(parts):
                raise ValueError(
                    f"An output of {self.name} has no gradient to any input. {_CUT} "
                    "If the output is meant to be constant, detach it."
                )
            unused = [
                j for j, g in enumerate(cotangents) if g is None and outputs[j].dtype.is_floating
            ]

            def gradient(i: int) -> Tensor:
                if terms := [part[i] for part in parts if i in part]:
                    return _to_torch(tf.add_n(terms), devices[i])
                if any(i in through(j, None) for j in unused):
                    return _to_torch(tf.zeros_like(inputs[i]), devices[i])
                raise ValueError(
                    f"{self.name} has no gradient for `{self.split.names[i]}`. {_CUT} "
                    "If the argument needs none, detach it."
                )

            return [gradient(i) if needs else None for i, needs in enumerate(wanted)]

        return [_to_torch(y, device) for y in outputs], pullback

    def _checked(self, output: Any) -> Any:
        tf = _tensorflow()
        if not isinstance(output, tf.Tensor | tf.Variable | tf.IndexedSlices):
            raise ValueError(
                f"{self.name} returned a {type(output).__name__}, which has no gradient. Return "
                "dense TensorFlow tensors: call a Keras model as `model(x)`, not by `predict`, "
                "and with KERAS_BACKEND=tensorflow."
            )
        if output.dtype.is_complex:
            raise TypeError(
                f"{self.name} returned complex values. Return real and imaginary parts."
            )
        return tf.convert_to_tensor(output)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Tensor | jax.Array)


def _to_tensorflow(tensor: Tensor) -> Any:
    """A copy that the tape may keep. It is also dense and aligned, or TensorFlow would abort."""
    tf = _tensorflow()
    if tensor.is_cuda and not tf.config.list_logical_devices("GPU"):
        raise RuntimeError(
            f"A tensor is on '{tensor.device}', but TensorFlow sees no card. Move the tensor "
            "with .cpu(), or give TensorFlow the CUDA libraries of its version. Its `and-cuda` "
            "extra installs CUDA 12's, which can break a torch that was built for CUDA 13."
        )
    # TensorFlow's kernels read int32 tensors from host memory.
    device = "cpu" if tensor.dtype == torch.int32 else tensor.device
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)
    if not copy.numel():
        return tf.zeros(copy.shape, str(copy.dtype).removeprefix("torch."))
    if copy.is_cuda:  # TensorFlow's DLPack knows no streams.
        torch.cuda.current_stream(copy.device).synchronize()
    return tf.experimental.dlpack.from_dlpack(to_dlpack(copy))


def _to_torch(value: Any, device: torch.device) -> Tensor:
    """A copy, since the tape or a variable may share the memory that torch could write to."""
    tf = _tensorflow()
    if "GPU" in value.backing_device:
        tf.test.experimental.sync_devices()
    shared = torch.from_dlpack(tf.experimental.dlpack.to_dlpack(value))
    copy = shared.to(device, copy=True)
    if shared.is_cuda:
        torch.cuda.current_stream(shared.device).synchronize()
    return copy
