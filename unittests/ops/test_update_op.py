"""distributed_fused_lamb called directly. The optimizer's tests cover it in every mode."""

import numpy as np
import paddle
import pytest
from support import reference
from support.modes import ON_GPU, PADDLE2, SHAPES, Session, assert_close, assert_same, randoms

import paddle_ext

NO_GROUP = "need Paddle 3" if PADDLE2 else "no process group with id 0.*init_parallel_env"
NO_GROUP = "no NCCL communicator" if ON_GPU else NO_GROUP

VIEWS = ("param_out", "master_param_out", "grad_out")


def tensors(values):
    return [paddle.to_tensor(np.asarray(value, "f")) for value in values]


def state_of(init):
    return {name: value for name, value in init._asdict().items() if name not in VIEWS}


def test_two_steps_in_one_program(mode):
    session = Session(mode)
    weights, first, second = randoms(0), randoms(1), randoms(2)
    feed = {f"x{i}": np.asarray(value, "f") for i, value in enumerate([*weights, *first, *second])}
    count, decayed = len(SHAPES), [1, 0, 1, 1, 0, 1]
    with session.build():
        inputs = [paddle.assign(session.input(name, value)) for name, value in feed.items()]
        init = paddle_ext.distributed_fused_lamb_init(
            inputs[:count], None, apply_weight_decay=decayed
        )
        rate = paddle.full([1], 0.01)
        for grads in (inputs[count : 2 * count], inputs[2 * count :]):
            result = paddle_ext.distributed_fused_lamb(
                init.param_out, grads, **state_of(init), learning_rate=rate, max_global_grad_norm=2
            )
    expected = reference.Lamb(weights, decays=[0.01 * flag for flag in decayed], clip=2)
    expected.step(first)
    expected.step(second)
    outputs = [result.found_inf, result.stop_update, result.step, init.beta1_pow, *init.param_out]
    assert_close(session.fetch(outputs, feed), [[False], [False], [2], [0.9**3], *expected.weights])


class Case:
    def __init__(self, **init_options):
        self.weights, self.grads = randoms(0), tensors(randoms(1))
        self.params = tensors(self.weights)
        self.state = state_of(
            paddle_ext.distributed_fused_lamb_init(self.params, None, **init_options)
        )
        self.state["learning_rate"] = paddle.full([], 0.01)

    def step(self, **changes):
        return paddle_ext.distributed_fused_lamb(
            self.params, self.grads, **{**self.state, **changes}
        )


def test_gradients_are_read_in_place_or_adopted():
    case = Case()
    addresses = [grad.data_ptr() for grad in case.grads]
    case.step()
    assert [grad.data_ptr() for grad in case.grads] == addresses
    assert not case.state["fp32_fused_grad"].numpy().any()
    case.step(adopt_grad=True)
    assert case.grads[0].data_ptr() == case.state["fp32_fused_grad"].data_ptr()
    assert_same([grad.numpy() for grad in case.grads], randoms(1))


def test_parameters_that_swapped_their_memory_keep_their_values():
    a, b = tensors(randoms(0, shapes=[(4,), (4,)]))
    state = state_of(paddle_ext.distributed_fused_lamb_init([a, b], None))
    before = [a.numpy(), b.numpy()]
    paddle_ext.distributed_fused_lamb([b, a], [None, None], **state, learning_rate=paddle.ones([1]))
    assert_same([a.numpy(), b.numpy()], before)
    assert b.data_ptr() == state["fp32_fused_param"].data_ptr()


def test_one_tensor_as_the_gradient_of_two_parameters():
    weights, (grad,) = randoms(0, shapes=[(4,), (4,)]), tensors(randoms(1, shapes=[(4,)]))
    params, expected = tensors(weights), reference.Lamb(weights)
    state = state_of(paddle_ext.distributed_fused_lamb_init(params, None))
    for _ in range(3):
        grad.scale_(-2)
        expected.step([grad.numpy()] * 2)
        paddle_ext.distributed_fused_lamb(
            params, [grad, grad], **state, adopt_grad=True, learning_rate=paddle.full([1], 0.01)
        )
    assert_close([param.numpy() for param in params], expected.weights)


def ints(*values):
    return paddle.to_tensor(values, "int32")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda: {"epsilon": -1e-3}, "got epsilon = -0.001"),
        (lambda: {"beta1": 1.5}, "got beta1 = 1.5"),
        (lambda: {"weight_decay": float("nan")}, "got weight_decay = nan"),
        (lambda: {"lr_ratios": [1.0]}, r"len\(lr_ratios\) = 1, len\(param\) = 6"),
        (lambda: {"rank": 1}, "got rank = 1, nranks = 1"),
        (lambda: {"nranks": 2}, NO_GROUP),
        (lambda: {"acc_steps": 2}, "fp32_acc_fused_grad is missing"),
        (lambda: {"learning_rate": paddle.ones([2])}, r"numel\(learning_rate\) = 2"),
        (lambda: {"learning_rate": paddle.full([1], np.nan)}, "learning_rate = nan"),
        (lambda: {"learning_rate": 0.1}, "learning_rate must be a Tensor, got 0.1"),
        (lambda: {"global_scale": paddle.zeros([1])}, "got global_scale = 0"),
        (lambda: {"moment2": paddle.zeros([3])}, r"shape\(moment2\) = \[3\]"),
        (
            lambda: {"moment1": paddle.zeros([3]), "moment2": paddle.zeros([3])},
            "moment1 has 3 elements",
        ),
        (
            lambda: dict.fromkeys(["moment1", "moment2"], Case().state["moment1"]),
            "are the same tensor",
        ),
        (lambda: {"fp32_fused_param": None}, "fp32_fused_param is missing"),
        (lambda: {"fp32_fused_grad": paddle.zeros([3])}, "fp32_fused_grad has 3 elements"),
        (lambda: {"param_order": ints(0, 0, 1, 2, 3, 4)}, "param_order is not a permutation"),
        (lambda: {"fused_param_offsets": ints(*range(7))}, r"param\[0\] has shape \[13, 7\]"),
        (lambda: {"param_info": ints(3, 1, 6, 0, 6, 0, 0, 0)}, "not made for rank = 0"),
        (lambda: Case(rank=1, nranks=2).state, "not made for rank = 0 of nranks = 1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(changes, message):
    case = Case()
    # A GPU's host does not read these two, and hears of them at the next step.
    is_late = ON_GPU and message in ("learning_rate = nan", "got global_scale = 0")
    kind = RuntimeError if message == "need Paddle 3" else (ValueError, TypeError)
    with pytest.raises(kind, match=f"distributed_fused_lamb: .*{message}"):  # noqa: PT012
        for _ in range(1 + is_late):
            case.step(**changes())
            case.state["step"].numpy()  # waits for the GPU
    assert_same([param.numpy() for param in case.params], case.weights)
    assert not any(
        case.state[name].numpy().any() for name in ("moment1", "step", "fp32_fused_grad")
    )
