"""Brings the forms that a matrix product is decomposed into back to ``matmul`` and ``linear``.

A ``bmm`` between reshapes that only join and part the batch dimensions is a ``matmul``. A product
whose right side is one matrix of fixed sizes is a ``linear``, of an input with any dimensions.
"""

from __future__ import annotations

from pt2kit.passes.rewriter import RESHAPES, Call, Rewriter, Value


def recognise_products(graph: Rewriter) -> None:
    for call in graph.calls("bmm"):
        _restore_batches(graph, call)
    for call in graph.calls("mm", "addmm", "bmm", "matmul"):
        if graph.suits_kernels(call.result) and (linear := _as_linear(graph, call)) is not None:
            _restore_rows(graph, linear)


def _restore_batches(graph: Rewriter, call: Call) -> None:
    user = graph.only_user(call)
    if user is None or user.op not in RESHAPES:
        return
    sizes = graph.sizes(user.result)
    if len(sizes) < 3 or sizes[-2:] != graph.sizes(call.result)[-2:]:
        return
    operands = []
    for operand in (call.args["self"], call.args["mat2"]):
        reshape = graph.source(operand, *RESHAPES)
        wanted = sizes[:-2] + graph.sizes(operand)[-2:]
        if reshape is None or graph.sizes(reshape.args["self"]) != wanted:
            return
        operands.append(reshape.args["self"])
    graph.rewrite(user, "matmul.default", self=operands[0], other=operands[1])


def _as_linear(graph: Rewriter, call: Call) -> Call | None:
    args = call.args
    rows = args["mat1" if call.op == "addmm" else "self"]
    matrix = _one_matrix(graph, args["other" if call.op == "matmul" else "mat2"], rows)
    if matrix is None or not graph.suits_kernels(rows, matrix):
        return None
    bias = args["self"] if call.op == "addmm" else None
    if bias is not None and graph.sizes(bias) != graph.sizes(matrix)[1:]:
        return None
    weight = graph.transposed(call, matrix)
    return graph.rewrite(call, "linear.default", input=rows, weight=weight, bias=bias)


def _one_matrix(graph: Rewriter, right: Value, left: Value) -> Value | None:
    """Find the matrix that the right side is, or repeats for each batch of the left."""
    sizes = graph.sizes(right)
    expand = graph.source(right, "expand")
    if expand is not None and sizes[:-2] == graph.sizes(left)[:-2]:
        right = expand.args["self"]
    is_fixed = all(isinstance(size, int) and size > 0 for size in sizes[-2:])
    return right if is_fixed and len(sizes) > 1 and graph.sizes(right) == sizes[-2:] else None


def _restore_rows(graph: Rewriter, linear: Call) -> None:
    user = graph.only_user(linear)
    flatten = graph.source(linear.args["input"], *RESHAPES)
    if user is None or user.op not in RESHAPES or flatten is None:
        return
    rows = flatten.args["self"]
    outputs, inputs = graph.sizes(linear.args["weight"])
    sizes = graph.sizes(rows)
    if sizes[-1:] == (inputs,) and graph.sizes(user.result) == (*sizes[:-1], outputs):
        graph.rewrite(user, "linear.default", **{**linear.args, "input": rows})
