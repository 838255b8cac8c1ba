"""Models whose rows influence each other. Each takes FP32 "x" of shape [N, 4] and gives "y"."""

from collections.abc import Callable
from functools import partial

import onnx
import onnx.parser

_CONSTANTS = """
    zero = Constant<value = int64[1] {0}>()
    one = Constant<value = int64[1] {1}>()
"""


def _build(body: str, output: str = "float[N, 4]", functions: str = "") -> onnx.ModelProto:
    return onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        mixer (float[N, 4] x) => ({output} y) {{ {_CONSTANTS} {body} }}
        {functions}"""
    )


def _mixer(body: str, **options: str) -> Callable[[], onnx.ModelProto]:
    return partial(_build, body, **options)


MIXERS: dict[str, Callable[[], onnx.ModelProto]] = {
    "sum_of_rows": _mixer("y = ReduceSum<keepdims = 1>(x, zero)", output="float[1, 4]"),
    "centred": _mixer("mean = ReduceMean(x, zero) y = Sub(x, mean)"),
    "softmax_down_columns": _mixer("y = Softmax<axis = 0>(x)"),
    "running_total": _mixer("axis = Squeeze(zero) y = CumSum(x, axis)"),
    "reversed": _mixer(
        """back = Constant<value = int64[1] {-1}>()
        far = Constant<value = int64[1] {-1000000}>()
        y = Slice(x, back, far, zero, back)"""
    ),
    "minus_first_row": _mixer("first = Gather(x, zero) y = Sub(x, first)"),
    "attention_between_rows": _mixer(
        "t = Transpose(x) scores = MatMul(x, t) weights = Softmax(scores) y = MatMul(weights, x)"
    ),
    "divided_by_batch_size": _mixer("n = Shape<end = 1>(x) count = Cast<to = 1>(n) y = Div(x, count)"),
    "plus_row_number": _mixer(
        """n = Shape<end = 1>(x)
        start = Squeeze(zero) limit = Squeeze(n) delta = Squeeze(one)
        numbers = Range(start, limit, delta)
        column = Unsqueeze(numbers, one)
        offsets = Cast<to = 1>(column)
        y = Add(x, offsets)"""
    ),
    "scrambled_by_reshape": _mixer("shape = Shape(x) t = Transpose(x) y = Reshape(t, shape)"),
    "dynamically_quantized": _mixer(
        "q, scale, offset = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, offset)"
    ),
    # Rows are left alone until some value exceeds 100.
    "rescaled_when_large": _mixer(
        """limit = Constant<value = float {100}>()
        peak = ReduceMax(x)
        ceiling = Max(peak, limit)
        factor = Div(limit, ceiling)
        y = Mul(x, factor)"""
    ),
    # Only the value 42 sets this one off.
    "branch_on_any_row": _mixer(
        """magic = Constant<value = float {42}>()
        hits = Equal(x, magic)
        flags = Cast<to = 1>(hits)
        most = ReduceMax<keepdims = 0>(flags)
        found = Cast<to = 9>(most)
        y = If(found) <
            then_branch = negate () => (float[N, 4] a) { a = Neg(x) },
            else_branch = keep () => (float[N, 4] b) { b = Identity(x) }>"""
    ),
    # Right for up to five rows.
    "branch_on_batch_size": _mixer(
        """n = Shape<end = 1>(x)
        few = Constant<value = int64[1] {5}>()
        many = Greater(n, few)
        y = If(many) <
            then_branch = negate () => (float[N, 4] a) { a = Neg(x) },
            else_branch = keep () => (float[N, 4] b) { b = Identity(x) }>"""
    ),
    "mean_inside_loop": _mixer(
        """rounds = Constant<value = int64 {2}>()
        always = Constant<value = bool {1}>()
        y = Loop(rounds, always, x) <
            body = round (int64 i, bool going, float[N, 4] old) => (bool again, float[N, 4] new) {
                again = Identity(going)
                mean = ReduceMean(old, zero)
                new = Add(old, mean)
            }>"""
    ),
    "scan_down_rows": _mixer(
        """start = Constant<value = float[4] {0, 0, 0, 0}>()
        last, y = Scan(start, x) <num_scan_inputs = 1,
            body = round (float[4] old, float[4] row) => (float[4] new, float[4] out) {
                new = Max(old, row)
                out = Identity(new)
            }>"""
    ),
    "hidden_in_function": _mixer(
        "y = local.Tidy<along = 0>(x)",
        functions="""<domain: "local", opset_import: ["" : 18]>
        Tidy<along>(a) => (b) { b = LogSoftmax<axis: int = @along>(a) }""",
    ),
    "filtered_rows": _mixer(
        """least = Constant<value = float {0}>()
        totals = ReduceSum<keepdims = 0>(x, one)
        keep = Greater(totals, least)
        y = Compress<axis = 0>(x, keep)"""
    ),
}
