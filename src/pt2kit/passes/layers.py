"""Makes one step of a linear layer or a convolution and the elementwise work that follows it.

The step computes ``activation(product * scale + shift + addend) * factor``. Batch norms, biases and
other numbers for each channel fold into the scale and the shift, and the weight stays as it is. The
addend and the factor have the sizes of the result. Each node must be the only user of the last.
A group norm or an instance norm among convolutions takes what follows it in the same way.
"""

from __future__ import annotations

import math
from typing import Any, Final

import msgspec
from msgspec.structs import replace

from pt2kit.passes.activations import bounds_of
from pt2kit.passes.layouts import drop_needless_restores, has_channels_last
from pt2kit.passes.rewriter import FUSED, Call, Rewriter, Value, is_number
from pt2kit.passes.windows import CONVOLUTIONS, convolution_arguments
from pt2kit.schema.program import SymInt

_BATCH_NORMS: Final = ("batch_norm", "_native_batch_norm_legit_no_training")
#: Fewer would leave most of each vector idle.
_LEAST_CHANNELS: Final = 8


class _Epilogue(msgspec.Struct):
    """The last arguments of the fused step, in order."""

    scale: Value | None = None
    shift: Value | None = None
    addend: Value | None = None
    factor: Value | None = None
    activation: str = "none"
    first: float = 0.0
    second: float = 0.0


def fuse_layers(graph: Rewriter) -> None:
    for call in graph.calls("linear", *CONVOLUTIONS):
        weight = call.args["weight"]
        bias = call.args.get("bias")
        if not graph.suits_kernels(call.args["input"], weight, bias or weight):
            continue
        sizes = graph.sizes(weight)
        if len(sizes) < 2 or not all(isinstance(size, int) and size > 0 for size in sizes):
            continue
        if sizes[0] in (1, 2) and math.prod(map(int, sizes[1:])) >= 128:
            continue  # It would leave most of each vector idle, and torch's is twice as fast.
        is_linear = call.op == "linear"
        args = {
            "x": call.args["input"],
            "weight": weight,
            "scales": None,
            "zero_points": None,
            "rounds": False,
            "head_size": 0,
        }
        if bias is not None and graph.sizes(bias) != sizes[:1]:
            continue
        if (found := args if is_linear else convolution_arguments(graph, call)) is not None:
            layer = _Layer(graph, call, channel_dim=-1 if is_linear else 1 - len(sizes))
            layer.fuse("linear" if is_linear else "convolution", found)


def fuse_group_norms(graph: Rewriter) -> None:
    if not has_channels_last(graph):
        return
    for call in graph.calls("group_norm", "native_group_norm", "instance_norm"):
        args = call.args
        x = args["input"]
        sizes = graph.sizes(x)
        vectors = [args[name] for name in ("weight", "bias") if name in args]
        if len(sizes) not in (3, 4) or not graph.suits_kernels(x, *vectors):
            continue
        if not isinstance(channels := sizes[1], int) or channels < _LEAST_CHANNELS:
            continue
        if "running_mean" in args or "running_var" in args or args.get("use_input_stats") is False:
            continue
        groups = args.get("num_groups", args.get("group", channels))
        epsilon = args.get("eps", 1e-5)
        if type(groups) is not int or not is_number(epsilon):
            continue
        layer = _Layer(graph, call, channel_dim=1 - len(sizes))
        layer.epilogue.scale = args.get("weight")
        layer.fuse("group_norm", {"x": x, "groups": groups, "epsilon": float(epsilon)})
    drop_needless_restores(graph)  # Only torch's norms need their layout, to round well.


class _Layer:
    def __init__(self, graph: Rewriter, call: Call, channel_dim: int) -> None:
        self.last = call
        self.epilogue = _Epilogue(shift=call.args.get("bias"))
        self._graph = graph
        self._channel_dim = channel_dim
        self._sizes = graph.sizes(call.result)
        meta = graph.tensor(call.result)
        self._vector = replace(
            meta,
            sizes=(meta.sizes[channel_dim],),
            strides=(SymInt(as_int=1),),
            storage_offset=SymInt(as_int=0),
        )

    def fuse(self, step: str, args: dict[str, Any]) -> None:
        """Make one step of the layer and the users that it can take. `args` come first."""
        metadata = self.last.node.metadata
        while self._absorb(self._fold):
            pass
        self._absorb(self._add)
        self._absorb(self._activate)
        self._absorb(self._multiply)
        epilogue = msgspec.structs.asdict(self.epilogue)
        fused = self._graph.rewrite(self.last, FUSED + step, **args, **epilogue)
        fused.node.metadata = metadata  # So that it counts for the layer's module.

    def _absorb(self, take: Any) -> bool:
        graph = self._graph
        user = graph.only_user(self.last)
        if user is None or not user.results or not graph.suits_kernels(user.result):
            return False
        if graph.sizes(user.result) != self._sizes or not take(user):
            return False
        self.last = user
        return True

    def _other(self, user: Call, *ops: str) -> Any:
        """Find the other operand, if `user` applies one of `ops` to the result so far."""
        if user.op not in ops:
            return None
        orders = user.either_way()
        own = self.last.result
        return next((other for first, other in orders if first == own and other != own), None)

    def _whole(self, user: Call, op: str) -> Value | None:
        other = self._other(user, op)
        is_whole = self._graph.suits_kernels(other) and self._graph.sizes(other) == self._sizes
        return other if is_whole else None

    def _add(self, user: Call) -> bool:
        self.epilogue.addend = self._whole(user, "add")
        return self.epilogue.addend is not None

    def _multiply(self, user: Call) -> bool:
        self.epilogue.factor = self._whole(user, "mul")
        return self.epilogue.factor is not None

    def _activate(self, user: Call) -> bool:
        epilogue = self.epilogue
        slope = user.args.get("negative_slope", 0.01)
        if (bounds := bounds_of(user)) is not None:
            epilogue.activation = "clamp"
            epilogue.first, epilogue.second = bounds
        elif user.op == "leaky_relu" and is_number(slope):
            epilogue.activation = "leaky"
            epilogue.first = float(slope)
        elif user.op == "gelu" and user.args.get("approximate") == "tanh":
            epilogue.activation = "gelu_tanh"
        elif user.op in ("gelu", "silu", "hardswish"):
            epilogue.activation = user.op
        return epilogue.activation != "none"

    def _fold(self, user: Call) -> bool:
        if user.op in _BATCH_NORMS:
            return self._fold_batch_norm(user)
        other = self._other(user, "add", "mul")
        if other is None or self._whole(user, user.op) is not None:
            return False
        if (vector := self._per_channel(user, other)) is None:
            return False
        if user.op == "mul":
            self._scale_by(user, vector)
        else:
            self._shift_by(user, vector)
        return True

    def _fold_batch_norm(self, user: Call) -> bool:
        args = user.args
        vectors = [args[name] for name in ("weight", "bias") if name in args]
        vectors += [args.get("running_mean"), args.get("running_var")]
        has_channels = len(self._sizes) + self._channel_dim == 1
        if not has_channels or args.get("training") or args["input"] != self.last.result:
            return False
        if not self._graph.suits_kernels(*vectors) or self.last.result in vectors:
            return False
        variance = self._emit(user, "add.Tensor", self=args["running_var"], other=args["eps"])
        scale = self._emit(user, "rsqrt.default", self=variance)
        if "weight" in args:
            scale = self._emit(user, "mul.Tensor", self=scale, other=args["weight"])
        self._shift_by(user, self._emit(user, "neg.default", self=args["running_mean"]))
        self._scale_by(user, scale)
        if "bias" in args:
            self._shift_by(user, args["bias"])
        return True

    def _per_channel(self, user: Call, operand: Any) -> Value | None:
        """Make a vector of an operand that has one number for each channel, or is a constant."""
        channels = self._sizes[self._channel_dim]
        if is_number(operand) and abs(operand) < 1e30:
            dtype = {"as_scalar_type": self._vector.dtype}
            options = {"dtype": dtype, "device": {"as_device": self._vector.device}}
            return self._emit(user, "full.default", size=[channels], fill_value=operand, **options)
        if not self._graph.suits_kernels(operand):
            return None
        sizes = self._graph.sizes(operand)
        wanted = [1] * len(sizes)
        if len(sizes) >= -self._channel_dim:
            wanted[self._channel_dim] = int(channels)
        if list(sizes) != wanted or channels not in sizes:
            return None
        return (
            operand
            if len(sizes) == 1
            else self._emit(user, "reshape.default", self=operand, shape=[-1])
        )

    def _scale_by(self, user: Call, vector: Value) -> None:
        epilogue = self.epilogue
        if epilogue.shift is not None:
            epilogue.shift = self._emit(user, "mul.Tensor", self=epilogue.shift, other=vector)
        if epilogue.scale is not None:
            vector = self._emit(user, "mul.Tensor", self=epilogue.scale, other=vector)
        epilogue.scale = vector

    def _shift_by(self, user: Call, vector: Value) -> None:
        if self.epilogue.shift is not None:
            vector = self._emit(user, "add.Tensor", self=self.epilogue.shift, other=vector)
        self.epilogue.shift = vector

    def _emit(self, before: Call, target: str, /, **args: Any) -> Value:
        return self._graph.emit(before, target, self._vector, **args)
