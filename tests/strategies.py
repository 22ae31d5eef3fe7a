"""Random valid calls, drawn in styles that between them reach every family."""

from hypothesis import strategies as st

from tests.oracle import Case

STYLES = ("grouped", "narrow", "depthwise", "multiplier", "short line", "large filter", "tiny plane")
_DTYPES = ["float16", "bfloat16", "float32", "float64"]
_LAYOUTS = ["contiguous", "channels_last"]
_TWISTS = [None, None, None, "strided_input", "offset_input", "expanded_grad", "permuted_weight"]


@st.composite
def cases(draw, styles=STYLES):
    style = draw(st.sampled_from(styles))
    rank = 1 if style == "short line" else draw(st.integers(1, 3))
    transposed = draw(st.booleans())

    def pick(*values):
        return draw(st.sampled_from(values))

    def each(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    groups, in_width, out_width = pick(1, 2, 3, 4, 6, 8), 1, 1
    kernel, stride, dilation, dtype = each(1, 6 - rank), each(1, 5 - rank), each(1, 3), pick(*_DTYPES)
    if style == "grouped":
        groups, in_width, out_width = pick(1, 2, 3), pick(1, 2, 4, 5, 8, 16, 24), pick(1, 2, 4, 5, 8, 16, 24)
    elif style == "narrow":
        groups, in_width, out_width = pick(2, 3, 5), pick(2, 4, 8, 16), pick(2, 4, 8, 16)
        kernel, stride, dilation, dtype = each(1, 3), each(1, 2), [1] * rank, pick(*_DTYPES[:2])
    elif style == "multiplier":
        groups, out_width = pick(1, 2, 3), pick(2, 3)
    elif style == "short line":
        stride = [1]
    elif style == "large filter":
        groups, out_width, dtype = pick(1, 2), pick(1, 1, 2), pick(*_DTYPES[:2])
        kernel, stride, dilation = (
            [*each(1, 3)[1:], pick(7, 12, 33, 70)],
            each(1, pick(1, 2)),
            each(1, pick(1, 2)),
        )

    if style == "tiny plane":
        kernel, size = [pick(5, 7, 9), pick(5, 9, 13)], [draw(st.integers(2, 8)) for _ in "hw"]
        op, layout = "conv_transpose" if transposed else "conv", pick(*_LAYOUTS)
        shapes = (pick(1, 3, 17), groups, *size), (groups, 1, *kernel)
        return Case(
            *shapes,
            op,
            padding="same",
            groups=groups,
            dtype=pick(*_DTYPES[:2]),
            layout=layout,
            twist=pick(*_TWISTS),
        )

    named = ["valid", "same", "causal"]
    padding = pick(*named, each(0, 3), list(zip(each(0, 3), each(0, 3), strict=True)))
    # Large enough that the filter fits, and that cropping leaves something.
    if transposed:
        least = [0 if isinstance(padding, str) else 6] * rank
    else:
        least = [
            0 if padding in ("same", "causal") else d * (k - 1) for k, d in zip(kernel, dilation, strict=True)
        ]
    size = [cells + extra for cells, extra in zip(least, each(1, (70, 6, 2)[rank - 1]), strict=True)]
    size[-1] += -size[-1] % pick(1, 1, 2, 8 if rank < 3 else 4)  # Aligned rows take other paths.
    limits = [max(pair) for pair in zip(stride, dilation, strict=True)]
    extra = [draw(st.integers(0, limit - 1)) for limit in limits] if transposed and padding != "same" else 0
    weight = (groups * in_width, out_width) if transposed else (groups * out_width, in_width)
    return Case(
        (draw(st.integers(1, 4 - rank)), groups * in_width, *size),
        (*weight, *kernel),
        "conv_transpose" if transposed else "conv",
        draw(st.booleans()),
        stride,
        padding,
        dilation,
        groups,
        extra,
        dtype,
        pick(*_LAYOUTS),
        pick(*_TWISTS),
        pick(None, None, None, "relu", "silu"),
    )
