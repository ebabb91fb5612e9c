from dataclasses import replace

import harness
import numpy as np
import pytest
from support.gpu.device import Counting
from support.gpu.norms import Norm
from support.norms import DTYPES, HARD_ROWS, KINDS, Case


@pytest.mark.parametrize("dtype", DTYPES)
def test_teams_of_every_size(device, dtype):
    """From one thread for a row to several warps, in whole packs and not."""
    for index, width in enumerate([1, 8, 24, 67, 128, 360, 520, 1032, 1031]):
        case = Case.random(
            KINDS[index % 2], 3, width, dtype, [dtype if width < 100 else None, None]
        )
        case.check(Norm(device, case).run())


@pytest.mark.large
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_that_fill_a_block_or_outgrow_it(device, kind, dtype):
    for rows, width in [(2, 8192), (4, 8201), (2, 16392)]:
        case = Case.random(kind, rows, width, dtype, mean=3 * (rows == 4))
        case.check(Norm(device, case).run())


@pytest.mark.parametrize(
    ("rows", "width"),
    [(130, 200), (9, 1100), pytest.param(3001, 40, marks=pytest.mark.large)],
)
def test_gradients_are_summed_over_turns_teams_and_blocks(device, rows, width):
    case = Case.random("layer_norm", rows, width)
    case.check(Norm(device, case).run())


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("dtype", DTYPES)
def test_enough_rows_for_several_turns_of_a_whole_gpu(device, dtype):
    for index, width in enumerate([8, 67, 768, 5120, 8192, 20_000]):
        case = Case.random(KINDS[index % 2], 2**20 * 3 // width + 1, width, dtype)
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


@pytest.mark.parametrize("width", [24, 67, 520])
def test_a_row_that_is_summed_again_does_not_change_its_neighbours(device, width):
    easy = Case.random("layer_norm", 5, width)
    mixed = replace(easy, x=easy.x * np.float32([[1], [1e30], [1], [1], [1]]))
    mixed.x[3] += 1e4
    results, expected = Norm(device, mixed).run(), Norm(device, easy).run()
    mixed.check(results)
    for name in ("out", "x"):
        rows, alone = (each[name].reshape(5, width)[::2] for each in (results, expected))
        np.testing.assert_array_equal(rows, alone)


def test_teams_without_a_row_add_nothing_even_with_no_epsilon(device):
    case = replace(Case.random("layer_norm", 3, 24), epsilon=0)
    case.check(Norm(device, case).run())


@pytest.mark.parametrize("width", [16, pytest.param(1104, marks=pytest.mark.large)])
def test_bits_do_not_depend_on_alignment_or_schedule(device, width):
    case = Case.random("layer_norm", 2, width, "bfloat16", ["float32", "bfloat16"], mean=width > 16)
    expected = Norm(device, case).run()
    for name in ["x", "scale", "bias", "out_grad", "out", "x_grad", "scale_grad"]:
        np.testing.assert_equal(Norm(device, case, offsets=[name]).run(), expected)


@pytest.mark.emulator
@pytest.mark.parametrize(("frozen", "launches"), [([], 3), (["scale", "bias"], 2)])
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
    harness.norm_forward(problem, (0, 0, "uint8"), device.stream)
    case.check({"out": out.part(2**31, width).read()})
