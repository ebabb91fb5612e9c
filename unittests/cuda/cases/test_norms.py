import harness
import numpy as np
import pytest
from support.gpu.device import Counting
from support.gpu.norms import Norm
from support.norms import DTYPES, HARD_ROWS, KINDS, Case

# In packs of 128 bits: a warp holds 128, and a block 1024, or 256 under ThreadSanitizer.
PACKS = [1, 45, 128, 129]


def pack_of(dtype):
    return {"float64": 2, "float32": 4}.get(dtype, 8)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_for_a_warp_and_for_a_block(device, dtype):
    for index, width in enumerate([1, 67, *(packs * pack_of(dtype) for packs in PACKS)]):
        kind = KINDS[index % 2]
        case = Case.random(kind, 3, width, dtype, [dtype if width < 100 else None, None])
        case.check(Norm(device, case).run())


@pytest.mark.large
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_beyond_the_registers(device, kind, dtype):
    for width in (1030 * pack_of(dtype), 1030 * pack_of(dtype) + 1):
        case = Case.random(kind, 2, width, dtype)
        case.check(Norm(device, case).run())


@pytest.mark.parametrize("rows", [17, pytest.param(300, marks=pytest.mark.large)])
def test_gradients_are_summed_over_slabs_of_rows(device, rows):
    case = Case.random("layer_norm", rows, 40)
    case.check(Norm(device, case).run())


@pytest.mark.parametrize(
    ("dtype", "columns", "frozen"),
    [
        ("float16", ("float32", "float16"), []),
        ("bfloat16", ("float16", "float32"), ["x"]),
        ("float32", ("bfloat16", "float16"), ["scale"]),
        ("float32", (None, "float32"), ["bias"]),
        ("float64", ("float64", "float64"), ["bias"]),
    ],
)
def test_columns_of_other_dtypes_and_unwanted_gradients(device, dtype, columns, frozen):
    case = Case.random("layer_norm", 2, 40, dtype, columns)
    case.check(Norm(device, case, frozen=frozen).run())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows(device, kind, name):
    case = Case.hard(kind, name, 2, 24)
    case.check(Norm(device, case).run())


def test_a_block_sums_its_row_again_about_the_mean(device):
    case = Case.random("layer_norm", 2, 520, columns=[None, None], mean=1e4)
    case.check(Norm(device, case).run())


@pytest.mark.parametrize("width", [16, pytest.param(1104, marks=pytest.mark.large)])
def test_bits_do_not_depend_on_alignment_or_schedule(device, width):
    case = Case.random("layer_norm", 2, width, "bfloat16", ["float32", "bfloat16"])
    expected = Norm(device, case).run()
    for name in ["x", "scale", "bias", "out_grad", "out", "x_grad", "scale_grad"]:
        np.testing.assert_equal(Norm(device, case, offsets=[name]).run(), expected)


@pytest.mark.emulator
@pytest.mark.parametrize(("frozen", "launches"), [([], 4), (["scale", "bias"], 2)])
def test_launches_neither_wait_nor_allocate(device, frozen, launches):
    norm = Norm(device, Case.random("layer_norm", 2, 8), frozen=frozen)
    with Counting() as used:
        norm.launch()
    assert (used.launches, used.copies) == (launches, 0)
    assert used.synchronizations == used.allocations == used.on_default_stream == 0


def test_a_small_workspace_is_refused(device):
    norm = Norm(device, Case.random("rms_norm", 2, 8))
    norm.workspace = norm.workspace.part(0, 16)
    with pytest.raises(ValueError, match=r"the workspace has 16 bytes, but \d+ are needed"):
        norm.launch()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("width", [64, 8192])
def test_more_than_2_to_the_31_elements(device, width):
    case = Case.random("rms_norm", 1, width, "float16", [None, None])
    x, out = (device.zeros(2**31 + width, "float16") for _ in range(2))
    x.part(2**31, width).write(case.x)
    problem = ({"x": x.span, "out": out.span}, width, case.epsilon, False)
    harness.normalize(problem, (0, 0, "uint8"), device.stream)
    case.check({"out": out.part(2**31, width).read()})
