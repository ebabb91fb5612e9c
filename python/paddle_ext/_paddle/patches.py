"""Everything that paddle_ext changes in Paddle. Only names that stand here can be replaced.

`paddle-ext doctor` reads this file by its path, so it imports neither Paddle nor the package.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Patch(NamedTuple):
    when: str
    targets: str  # separated by spaces, each after the last name of its module or class
    why: str


IMPORT = "At import"
LAZY = "Inside `paddle.LazyGuard`"
TRACING = "While `paddle_ext.to_static` traces"
EXPORTING = "While a converted model is traced or exported"

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
TENSOR_OPERATORS = [
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *(f"__{name}__" for name in ("lt", "le", "gt", "ge", "eq", "ne", "getitem")),
    "clone",
    "detach",
]
TENSOR_WRITERS = ["__init__", "_copy_to", "copy_", "_setitem_dygraph"]
TENSOR_READERS = ["numpy", "get_tensor", "_getitem_from_offset"]
TENSOR_CONVERSIONS = {"__float__": float, "__int__": int, "__index__": int}

PATCHES = [
    Patch(
        IMPORT,
        "OpDesc.infer_shape libpaddle.get_grad_op_desc OpProtoHolder.op_proto_map",
        "Our old-IR ops get their slots, shapes and gradients from Python.",
    ),
    Patch(
        IMPORT,
        "ir_backward.append_backward_ops libpaddle.get_grad_op_desc",
        "A gradient could read what an in-place op of ours has overwritten.",
    ),
    Patch(
        IMPORT,
        "Block.args Block.kwargs WhileOp.block_arguments",
        "Their results point into the block. One that outlives it can crash any later trace.",
    ),
    Patch(
        IMPORT,
        "ir_backward.inverse_sort_op backward_utils.get_real_op_inputs",
        "Inside a branch, an op that leaves out an optional output would get no gradient.",
    ),
    Patch(
        IMPORT,
        "RunnableProgram.clone RunnableProgram.apply_pir_program_pass pir_io.normalize_pir_program "
        "io.normalize_pir_program pir_io.pir_prune_with_input executor._add_pir_fetch_ops "
        "executor._add_feed_fetch_ops Program._prune_with_input",
        "Paddle's passes, its pruning and its views would miss a write by one of our ops.",
    ),
    Patch(
        IMPORT,
        "pir_io.normalize_pir_program io.normalize_pir_program",
        "It exports an output `x + 1` as `x`, if that is an input, a weight or another output.",
    ),
    Patch(
        IMPORT,
        "PartialProgramLayer.__init__",
        "An argument that our op writes may be strided, or overlap another.",
    ),
    Patch(
        IMPORT,
        "program_translator.show_op_callstack",
        "It refuses any write to a view, and ours can be followed.",
    ),
    Patch(
        IMPORT,
        "libpaddle.deserialize_pir_program",
        "The collectives and random ops of a loaded program would run in any order.",
    ),
    Patch(
        IMPORT,
        "libpaddle.serialize_pir_program libpaddle.deserialize_pir_program "
        "inference.create_predictor",
        "A saved program names the packages of its ops, and a load says which one to import.",
    ),
    Patch(
        IMPORT,
        "LazyGuard.__enter__ LazyGuard.__exit__ Initializer._lazy_init paddle.seed",
        "They leave no record of the order in which eager mode would draw the weights.",
    ),
    Patch(IMPORT, "Embedding.__init__", "Under `LazyGuard`, it forgets to clear the padding row."),
    Patch(IMPORT, "Value.contiguous", "It leaves no sign in a graph that a view has ended."),
    Patch(
        IMPORT,
        "paddle_api_config.paddle_api_list paddle_api_config.break_graph_set "
        "libpaddle.eval_frame_skip_file_prefix PaddleApiVariable.call_function",
        "The bytecode tracer records our ops, skips our files, and tells one op from another.",
    ),
    Patch(
        IMPORT,
        "pir.translate_to_pir pir.translate_to_pir_with_param_map",
        "They would mistake our optimizer's gradients for parameters.",
    ),
    Patch(
        IMPORT,
        "OpProtoHolder.op_proto_map executor._add_feed_fetch_ops pir.translate_to_pir "
        "pir.translate_to_pir_with_param_map",
        "A program may hold Paddle's own LAMB ops, or a stock op that a spec claims, and ours run "
        "in their place.",
    ),
    Patch(
        IMPORT,
        "DistributedFusedLamb._apply_gradients_impl",
        "Paddle 3 has removed the op that its own class appends, so that step is handed to ours.",
    ),
    Patch(
        IMPORT,
        "OptimizerWithMixedPrecision._add_dynamic_loss_scaling",
        "It can only raise for an optimizer that finds overflows itself.",
    ),
    Patch(
        IMPORT,
        "Model.save Model.load ModelCheckpoint.on_train_begin ModelCheckpoint._is_save "
        "ModelCheckpoint.on_epoch_end ModelCheckpoint.on_train_end",
        "They would keep only the first rank's shard of our optimizer, and in PIR not load it.",
    ),
    Patch(
        TRACING,
        "Layer.__getattribute__ Layer.__setattr__ _Environ.__getitem__",
        "A trace must know which attributes and environment variables it has read or changed.",
    ),
    Patch(TRACING, "pir_partial_program.grad", "Gradients reach their weights as in eager mode."),
    Patch(
        TRACING,
        "IfElseTransformer.visit_Call dy2static.AsDtype "
        "Value.item Value.numpy Value.register_hook paddle.seed",
        "Paddle's translation would quietly change what these mean, so they raise instead.",
    ),
    Patch(
        TRACING,
        "Layer.__call__",
        "A layer is translated even if a lambda, or code that has no source, calls it.",
    ),
    Patch(
        TRACING,
        " ".join(f"Tensor.{name}" for name in TENSOR_READERS),
        "Such code may read a tensor from outside the call, and a graph would keep today's values.",
    ),
    Patch(
        TRACING,
        "Value.stop_gradient paddle.grad autograd.grad",
        "Gradients must stop where they do in eager mode.",
    ),
    Patch(
        TRACING,
        "dy2static.Shape dy2static.IfElse Value.__bool__ _C_ops.reshape",
        "A size stays open in a model that branches on it.",
    ),
    Patch(
        TRACING,
        "core.prim_config libpaddle.call_vjp",
        "For CINN, Paddle would decompose some ops into formulas with other results or gradients.",
    ),
    Patch(
        EXPORTING,
        " ".join(f"Tensor.{x}" for x in (*TENSOR_OPERATORS, *TENSOR_WRITERS, *TENSOR_CONVERSIONS)),
        "Code that is not translated may compute with an eager tensor, which would crash Paddle.",
    ),
    Patch(EXPORTING, "dy2static.Call", "An eager tensor's method may have been bound earlier."),
    Patch(
        EXPORTING,
        "DygraphToStaticAst.get_static_ast FunctionCache._code_to_ast_caches "
        "SingleReturnTransformer.append_assign_to_return_node",
        "They mistranslate a loop's `else`, and some uses of `break` and `return`.",
    ),
    Patch(
        EXPORTING,
        "WhileOp.optimize_update",
        "It crashes on a loop that leaves a variable unchanged and also assigns it to another.",
    ),
    Patch(
        EXPORTING,
        "inplace_utils.check_view_value",
        "A write in place would be lost, so it raises instead.",
    ),
    Patch(
        EXPORTING,
        "Value.shape Value.__iter__ Value.__hash__ Value.__str__ Value.__format__ Value.__pow__ "
        "Value.__rpow__",
        "An open size must act as the int that it is in eager mode, or raise.",
    ),
    Patch(
        EXPORTING,
        "builtins.isinstance dy2static.Shape",
        "A value of the graph must count as the tensor or the number that it is in eager mode.",
    ),
    Patch(
        EXPORTING,
        "random.__class__ FunctionCache._converted_static_func_caches",
        "A graph must keep neither a draw of Python's or NumPy's, nor an old value of a global.",
    ),
    Patch(
        "While a converted model is exported",
        "Layer.__setattr__",
        "The saved program would ignore an assignment to a buffer.",
    ),
    Patch(
        "While a program with a write of ours is differentiated or exported",
        "libpaddle.call_vjp pir_io.get_real_op_outputs",
        "A gradient that needs overwritten values is refused, and an export keeps the write.",
    ),
    Patch(
        "From the first dygraph optimizer",
        "AmpScaler._unscale",
        "For our optimizer it would miss `main_grad` and shards, and shuffle a strided gradient.",
    ),
    Patch(
        "From the first dygraph optimizer on several ranks",
        "HybridParallelOptimizer.__init__",
        "Around our optimizer, fleet's wrapper must not reduce, shard or clip a second time.",
    ),
    Patch(
        "From the first dygraph optimizer with replicas",
        "DataParallel.__call__",
        "We average what it would spoil: master and sharded gradients, and float16 on the CPU.",
    ),
    Patch(
        "From the first optimizer that shards its gradients",
        "EagerParamBase.grad EagerParamBase.grad_ EagerParamBase.clear_gradient",
        "Clipping or clearing a gradient that has been sent would do nothing, so it raises.",
    ),
    Patch(
        "From the first op that a pass erases",
        "Executor._run_pir_impl ir_backward.calc_gradient_helper ir_backward.append_backward "
        "pir_io.normalize_pir_program io.normalize_pir_program Program.clone Program._prune "
        "Program._prune_with_input libpaddle.serialize_pir_program",
        "A value that a user still holds is replaced, where Paddle would drop it in silence.",
    ),
    Patch(
        "From the first stock LAMB op that accumulates gradients",
        "_StandaloneExecutor.__init__",
        "No startup program creates the sums, which Paddle's kernel would allocate itself.",
    ),
    Patch(
        "From the first use of a group of several ranks",
        "AsyncWorkQueue::AddTask",
        "A collective in a graph must know which thread runs that graph.",
    ),
    Patch(
        "From the first `plan.initialize`",
        "Executor._run_pir_impl",
        "Paddle would run a whole program on one rank's pieces of the weights.",
    ),
    Patch(
        LAZY,
        "_C_ops.gaussian _C_ops.uniform _C_ops.randint _C_ops.randperm",
        "They would take the random numbers of the weights that are yet to be drawn.",
    ),
    Patch(
        "While `sharding.parallelize` traces",
        "ir_backward.inverse_sort_op",
        "Gradients are built in the reverse of the written order, which is the same on all ranks.",
    ),
    Patch(
        "While `sharding.parallelize` compares a trace with eager mode",
        "Layer.__getattr__ ParameterList.__getitem__ ParameterList.__iter__",
        "A layer gathers a weight whenever it reads one, so no rank holds them all.",
    ),
    Patch(
        "From the first `sharding.parallelize` on several ranks",
        "ClipGradByGlobalNorm._dygraph_clip AmpScaler._unscale",
        "The norm, and whether a gradient is finite, must cover the pieces on other ranks.",
    ),
    Patch(
        "From the first `sharding.parallelize` on several ranks",
        "Optimizer.__init__ Optimizer._create_optimization_pass ClipGradByNorm._dygraph_clip "
        "EagerParamBase.grad_ DataParallel.__init__ MetaParallelBase.__init__ "
        "HybridParallelOptimizer.__init__ paddle.save distributed.save_state_dict "
        "Layer.set_state_dict Layer.set_dict Layer.load_dict Optimizer.state_dict "
        "Optimizer.set_state_dict Optimizer.load_state_dict "
        "hybrid_parallel_util.fused_allreduce_gradients_with_group",
        "These raise where they would take one rank's piece or gradient for the whole.",
    ),
    Patch(
        "From the first `optimizer.attach` for a parallelized model",
        "TrainingArguments.dataset_rank TrainingArguments.dataset_world_size paddle.DataParallel",
        "The Trainer deals out batches along the mesh's data axis, and does not wrap the model.",
    ),
    Patch(
        "From the first parameter that `parallelize` divides",
        "eager.run_partial_grad",
        "It skips the hook that tells a piece's gradient in the model from that of other code.",
    ),
    Patch(
        "From the first trace that trains",
        "eager.run_partial_grad",
        "A trace has no second derivative, and no gradient for its inner tensors, so these raise.",
    ),
    Patch(
        "From the first recomputed trace",
        "ValuePreservePass.attach_preserved_name",
        "It lists all ops again for each parameter, which takes seconds in a deep model.",
    ),
    Patch(
        "From the first trace or recomputed program on the CPU",
        "DeviceContext::SetAllocator",
        "Large CPU tensors come from a bounded arena, as glibc would keep many times their size.",
    ),
    Patch(
        "From the first package with a `PD_BUILD_OP` source",
        "eager.run_partial_grad libpaddle.call_vjp",
        "Paddle would leave such an op out of a higher derivative.",
    ),
    Patch(
        "From the first `check_op`",
        "DeviceContext::SetAllocator",
        "While it runs, what our kernels allocate gets margins, in which an overrun shows.",
    ),
    Patch(
        "From the first recomputed program on the CPU, or collective or random op in PIR",
        "PirDependencyBuilder::Build CreateInterpreterCoreGarbageCollector",
        "A program that we have marked runs in its written order, and frees each tensor at once.",
    ),
    Patch(
        "From the first collective inside `if` or `while` in PIR, if those two cannot be replaced",
        "FLAGS_new_executor_sequential_run",
        "Nothing less would keep the ranks' calls in order.",
    ),
    Patch(
        "From the first collective or random op inside `if` or `while` in the old IR",
        "OpDesc.set_block_attr libpaddle.get_grad_op_desc",
        "The enclosing op keeps its place among the others.",
    ),
]

# Without their owners, whose names differ between Paddle's versions.
_NAMES = {target.rpartition(".")[2] for patch in PATCHES for target in patch.targets.split()}


def _require_listed(name: str) -> None:
    if name not in _NAMES:
        raise LookupError(f"{name} must be listed in _paddle/patches.py before it is replaced")


def replace(owner: Any, name: str, replacement: Any) -> None:
    _require_listed(name)
    setattr(owner, name, replacement)


def wrap(owner: Any, name: str, guard: Callable[..., Any]) -> None:
    """`guard` takes Paddle's function before its arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return guard(stock, *args, **kwargs)

    replace(owner, name, guarded)


@contextlib.contextmanager
def replacing(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    """Each change is the arguments of `replace`, and lasts for the `with`."""
    from unittest import mock  # slow to import

    with contextlib.ExitStack() as stack:
        for owner, name, replacement in changes:
            _require_listed(name)
            stack.enter_context(mock.patch.object(owner, name, replacement, create=True))
        yield
