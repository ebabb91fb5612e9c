"""What an op does besides computing its results, and the programs that this rules out."""

from __future__ import annotations

import paddle

from paddle_ext import _pir
from paddle_ext.passes.recompute.rewrite import ADDED_KINDS

_RANDOM = frozenset(
    """bernoulli binomial class_center_sample dirichlet exponential fractional_max_pool2d
    fractional_max_pool3d gaussian gaussian_inplace gumbel_softmax multinomial poisson randint
    random randperm rrelu standard_gamma top_p_sampling truncated_gaussian_random uniform
    uniform_inplace""".split()  # noqa: SIM905
)
_RANDOM_IF_SET = ("dropout", "dropout_prob", "dropout_rate", "dropout_p", "attn_dropout_rate")
DETACH = "share_data_"
_OBSERVERS = ("print", "assert", "py_func", "py_func_", "check_numerics")


def writes(op: _pir.Operation) -> dict[int, int]:
    """For each result that is an operand changed in place, the operand's index."""
    if not op.name().endswith("_") or _pir.kind(op) == DETACH:
        return {}
    return dict(paddle.base.libpaddle.pir.get_op_inplace_info(op))


def acts_unseen(op: _pir.Operation) -> bool:
    return not op.num_results() or op.num_regions() > 0 or _pir.kind(op) in _OBSERVERS


def is_random(op: _pir.Operation) -> bool:
    kind = _pir.kind(op).rstrip("_")
    if kind.endswith("_grad") or (op.has_attr("is_test") and op.attrs()["is_test"]):
        return False
    if kind in _RANDOM or (op.has_attr("seed") and kind != "rnn"):  # whose seed is for dropout
        return True
    return any(op.has_attr(name) and op.attrs()[name] for name in _RANDOM_IF_SET)


def require_single_device(program: _pir.Program) -> None:
    for op in _pir.walk(program.global_block()):
        if "distributed_fused_lamb" in op.name():
            raise ValueError(
                "the program has DistributedFusedLamb in it already. Do not call minimize: "
                "pass optimizer= to partition, with the loss first in fetch_list"
            )
        if _pir.kind(op) in ADDED_KINDS:
            raise ValueError(
                "recompute_layers has rewritten this program, but must come after partition: "
                "call it on plan.program"
            )
        if op.has_attr("ring_id"):
            raise ValueError(
                f"the program has the collective {_pir.kind(op)}, but partition takes a program "
                "for a single device, and only once"
            )
        if _pir.kind(op).rstrip("_") == "rnn" and is_random(op):
            raise NotImplementedError(
                "cannot partition an rnn with dropout, as the ranks cannot share its masks. "
                "Stack single layers, with a Dropout between them"
            )
        if op.num_regions():
            _require_pure_blocks(op)


def _require_pure_blocks(op: _pir.Operation) -> None:
    """Blocks run as they are on every rank, so they must do the same on each."""
    outer = {_pir.key(value) for value in paddle.base.libpaddle.pir.get_used_external_value(op)}
    for inner in _pir.nested(op):
        targets = [inner.operand_source(index) for index in writes(inner).values()]
        if is_random(inner):
            problem = "is random, so the ranks would disagree"
        elif any(_pir.key(value) in outer and value.is_dense_tensor_type() for value in targets):
            problem = "changes a tensor from outside in place"
        else:
            continue
        raise NotImplementedError(
            f"cannot partition this {_pir.kind(op)}: the {_pir.kind(inner)} in it {problem}. "
            "Move that op out of the block"
        )
