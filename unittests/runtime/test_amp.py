"""The dtypes that ops get under `auto_cast`, in eager mode and in each kind of trace."""

import numpy as np
import paddle
import pytest
from support.amp import auto_cast
from support.modes import cpu_only, needs_paddle3
from support.norm_graphs import Inputs, evaluate, kinds, new_program

import paddle_ext
from paddle_ext import passes
from paddle_ext._host import dtype_name
from paddle_ext_codegen.check.library import load_library
from paddle_ext_codegen.spec.errors import SpecError

pytestmark = [
    cpu_only("the test ops have no GPU kernel"),
    needs_paddle3("its traces are PIR"),
    pytest.mark.filterwarnings("ignore"),
]
HALVES = ["float16", "bfloat16"]
SETTINGS = [("O1", "float16"), ("O1", "bfloat16"), ("O2", "float16"), ("O2", "bfloat16")]
WAYS = {
    "eager": lambda layer: layer,
    "ours": paddle_ext.to_static,
    "syntax": lambda layer: paddle.jit.to_static(layer, full_graph=True),
    "bytecode": lambda layer: paddle.jit.to_static(layer, full_graph=False),
}
X, Y, Z = np.random.default_rng(0).normal(1, 0.5, (3, 2, 8)).astype("f")


class Calling(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y, z):
        return self.function(x, y, z)


def tensor(array, dtype="float32"):
    made = paddle.to_tensor(array).astype(dtype)
    made.stop_gradient = False
    return made


def values(made):
    return made.astype("float32").numpy()


def rounded(array, dtype):
    return values(tensor(array, dtype))


@pytest.mark.parametrize(("level", "half"), SETTINGS)
@pytest.mark.parametrize("way", WAYS)
def test_results_and_gradients_in_every_way(plugin, way, level, half):
    def function(x, y, z):
        product = plugin.half_product(x, y, z)
        return product, plugin.scaled_product(product, z), paddle_ext.rms_norm(product, z[0])

    model = WAYS[way](Calling(function))
    for _ in range(2):  # ours also runs the eager model at first
        x, y, z = tensor(X), paddle.to_tensor(Y), paddle.to_tensor(Z)
        with auto_cast(level=level, dtype=half):
            results = model(x, y, z)
        results[1].sum().backward()
        assert [dtype_name(r.dtype) for r in (*results, x.grad)] == [half, "float32"] * 2
        product = rounded(rounded(X, half) * rounded(Y, half) * Z, half)
        np.testing.assert_array_equal(values(results[0]), product)
        np.testing.assert_array_equal(values(results[1]), 2 * product * Z)
        normed = product / np.sqrt((product**2).mean(-1, keepdims=True) + 1e-6) * Z[0]
        np.testing.assert_allclose(values(results[2]), normed, rtol=1e-2)
        gradient = rounded(rounded(2 * Z, half) * rounded(Y, half) * Z, half)
        np.testing.assert_array_equal(values(x.grad), gradient)
    if way == "ours":
        assert [report.not_traced for report in model.forward.reports] == [None]


@pytest.mark.parametrize("way", WAYS)
def test_a_model_may_turn_the_casts_off_inside(plugin, way):
    def function(x, y, _):
        with paddle.amp.auto_cast(enable=False):
            full = plugin.half_product(x, y)
        return full, plugin.half_product(x, y)

    with auto_cast():
        results = WAYS[way](Calling(function))(tensor(X), tensor(Y), tensor(Z))
    assert [dtype_name(result.dtype) for result in results] == ["float32", "float16"]


def result_dtypes(op, dtypes, **options):
    """In dygraph and in PIR."""
    with auto_cast(**options):
        eager = op(*(tensor(X, dtype) for dtype in dtypes))
    with new_program():
        inputs = [paddle.static.data(f"x{i}", [-1, 8], dtype) for i, dtype in enumerate(dtypes)]
        with auto_cast(**options):
            return {dtype_name(eager.dtype), dtype_name(op(*inputs).dtype)}


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize(
    ("name", "given", "options", "expected"),
    [
        ("half_product", "full full", {"level": "OD"}, "half"),
        ("half_product", "full full", {"level": "O0"}, "full"),
        ("half_product", "full full", {"enable": False}, "full"),
        ("half_product", "half half", {"custom_black_list": ["probe_half_product"]}, "full"),
        ("full_product", "half half", {}, "full"),
        ("full_product", "half full", {"level": "O2"}, "full"),
        ("full_product", "full full", {"custom_white_list": ["probe_full_product"]}, "half"),
        ("uncast_product", "full full", {"custom_white_list": ["probe_uncast_product"]}, "full"),
        ("scaled_product", "half full", {"custom_white_list": ["probe_scaled_product"]}, "full"),
        ("scaled_product", "float64 float64", {"level": "O2"}, "float64"),
    ],
)
def test_the_spec_and_the_lists_choose_the_dtype(plugin, half, name, given, options, expected):
    names = {"half": half, "full": "float32", "float64": "float64"}
    dtypes = [names[word] for word in given.split()]
    found = result_dtypes(getattr(plugin, name), dtypes, dtype=half, **options)
    assert found == {names[expected]}


@pytest.mark.parametrize("options", [{}, {"level": "OD"}, {"level": "O2", "use_promote": False}])
@pytest.mark.parametrize("dtypes", [("bfloat16", "bfloat16"), ("bfloat16", "float32")])
def test_promote_does_as_paddles_own_op_does(plugin, dtypes, options):
    options = {**options, "dtype": "bfloat16"}  # for which the CPU has Paddle's kernel
    with new_program(), auto_cast(**options):
        x, y = (paddle.static.data(f"x{i}", [2, 8], dtype) for i, dtype in enumerate(dtypes))
        expected = dtype_name(paddle._C_ops.maximum(x, y).dtype)
    assert result_dtypes(plugin.promoted_product, dtypes, **options) == {expected}


def test_the_norms_are_cast_only_if_a_list_has_their_full_name():
    def norm(x):
        return paddle_ext.layer_norm(x)

    assert result_dtypes(norm, ["float16"]) == {"float16"}  # though Paddle's is on the black list
    assert result_dtypes(norm, ["float32"], level="O2", use_promote=False) == {"float32"}
    assert result_dtypes(norm, ["float16"], custom_black_list=["ext_layer_norm"]) == {"float32"}


def test_each_tensor_of_a_list_is_cast(plugin):
    assert result_dtypes(lambda *xs: plugin.exp_each(xs).outs[1], ["float32", "float16"]) == {
        "float32"
    }


@pytest.mark.parametrize("name", ["bump_", "cube_"])
def test_what_writes_is_refused_rather_than_cast(plugin, name):
    op = getattr(plugin, name)
    with paddle.no_grad(), auto_cast(), pytest.raises(TypeError, match="has dtype float16"):
        op(tensor(X, "float16"))
    with new_program(), auto_cast(), pytest.raises(TypeError, match="has dtype float16"):
        op(paddle.static.data("x", [2, 8], "float16"))


def test_a_view_is_of_the_tensor_itself(plugin):
    x = tensor(X, "float16")
    with auto_cast(custom_black_list=["probe_flat"]):
        assert plugin.flat(x).data_ptr() == x.data_ptr()


@pytest.mark.parametrize("way", WAYS)
def test_a_listed_in_place_op_writes_to_the_tensor_itself(way):
    model = WAYS[way](Calling(lambda x, y, _: paddle_ext._ext_ops.overwrite_(x, y)))
    x, y = paddle.to_tensor(X), paddle.to_tensor(Y)
    with auto_cast(level="O2", use_promote=False, custom_white_list=["ext_overwrite"]):
        model(x, y, y)
    np.testing.assert_array_equal(x.numpy(), Y)


def test_a_spec_cannot_ask_to_cast_an_in_place_op(tmp_path):
    (spec := tmp_path / "ops.yaml").write_text(
        "- op : bump_\n  args : (Tensor x)\n  output : Tensor(x)\n  inplace : (x -> x)\n"
        "  amp : float32\n  kernel :\n    func : bump\n"
    )
    with pytest.raises(SpecError, match=r"ops.yaml:5: error: an in-place op would write"):
        load_library([spec])


def test_a_bad_argument_is_still_named(plugin):
    with auto_cast(), pytest.raises(TypeError, match="half_product: y must be a Tensor"):
        plugin.half_product(tensor(X), Y)


def llama_norm(x, scale, _):
    wide = x.astype("float32")
    unit = wide * paddle.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.01)
    return unit.astype(scale.dtype) * scale


def plain_rms_norm(x, scale, _):
    return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.01) * scale


def stock_layer_norm(x, scale, bias):
    return paddle.nn.functional.layer_norm(x, [8], scale, bias, 0.001)


NORMS = [llama_norm, plain_rms_norm, stock_layer_norm]


# The others at O2 cannot be built here, as Paddle looks for each op's half kernel for the CPU.
@pytest.mark.parametrize(
    ("norm", "level", "half"),
    [(norm, "O1", half) for norm in NORMS for half in HALVES]
    + [(llama_norm, "O2", "bfloat16"), (stock_layer_norm, "O2", "bfloat16")],
)
def test_a_fused_norm_has_the_dtypes_and_values_of_the_formula(norm, level, half):
    """As after a matmul, x is half. O2 makes weights half too, but not those of a LayerNorm."""
    weights = half if level == "O2" and norm is not stock_layer_norm else "float32"

    def build(inputs, casts=True):
        given = inputs(4, 8, dtype=half), inputs(8, dtype=weights), inputs(8, dtype=weights)
        if not casts:
            return norm(*(value.astype("float32") for value in given))
        with auto_cast(level=level, dtype=half):
            return norm(*given)

    with new_program() as program:
        unfused = build(Inputs())
        dtype, reader = unfused.dtype, unfused.astype("float64").get_defining_op()
        with auto_cast(level=level, dtype=half):  # as when a trace is made
            report = passes.fuse_norms(program)
        assert len(report.fused) == 1, report
        assert reader.operand_source(0).dtype == dtype
        assert not {"pow", "mean", "layer_norm"} & set(kinds(program))

    # The CPU has no half kernels for the unfused graph, so the formula runs in float32.
    found, expected = evaluate(build), evaluate(lambda inputs: build(inputs, False), fuse=False)
    for got, want in zip(found.arrays, expected.arrays, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            bound = {"float16": 5e-3, "bfloat16": 4e-2}[half] * np.abs(want).max()
            np.testing.assert_allclose(got, want, rtol=0, atol=bound, strict=True)


@pytest.mark.parametrize("norm", NORMS)
def test_a_model_whose_norm_is_fused_gives_eager_modes_results(norm):
    def run(model):
        given = tensor(X, "bfloat16"), tensor(Y[0]), tensor(Z[0])
        with auto_cast(dtype="bfloat16"):
            result = model(*given)
        (result * paddle.to_tensor(Z)).sum().backward()
        return result, given[0].grad, given[1].grad

    model = paddle_ext.to_static(Calling(norm))
    for found, expected in zip(run(model), run(Calling(norm)), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(values(found), values(expected), atol=2e-2)
    assert [len(report.fuse_norms.fused) for report in model.forward.reports] == [1]


def test_a_traced_call_leaves_its_arguments_and_their_gradients_uncast():
    """The first call copies them, and a weight that only one result uses goes through a view."""
    model = paddle_ext.to_static(Calling(lambda *xs: [paddle_ext.rms_norm(x) for x in xs]))
    given = [tensor(array, "bfloat16") for array in (X, Y, Z)]
    with auto_cast(dtype="bfloat16"):
        results = model(*given)
    results[0].astype("float32").sum().backward()
    assert {dtype_name(t.dtype) for t in (*given, *results, given[0].grad)} == {"bfloat16"}
    assert [report.not_traced for report in model.forward.reports] == [None]


@pytest.mark.parametrize("way", ["ours", "syntax"])
def test_a_trace_writes_to_a_strided_argument_through_an_uncast_copy(way):
    model = WAYS[way](Calling(lambda x, y, _: paddle_ext._ext_ops.overwrite_(x, y) is None))
    x, y = (paddle.to_tensor(array).astype("bfloat16") for array in (X.repeat(2, 0), Y))
    strided = x[::2]
    with auto_cast(dtype="bfloat16"):
        model(strided, y, y)
    np.testing.assert_array_equal(values(x)[::2], values(y))
