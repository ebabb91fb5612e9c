"""The optimizer class."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import paddle
from paddle import static
from paddle.base import core
from paddle.base.dygraph.base import in_to_static_mode
from paddle.base.layer_helper import LayerHelper
from paddle.framework import in_dynamic_mode, in_pir_mode
from paddle.optimizer.lr import LRScheduler

from paddle_ext import _groups, _host
from paddle_ext._to_static import outside_graph

from .integrations import data_parallel, fleet
from .modes import graph
from .distributed import ranks
from .arguments import settings
from .modes.dygraph import DygraphTrainer
from .arguments.groups import Groups, by_parameter, own_copy
from .distributed.part import Part
from .base import Saving


def _setting(name: str, check: Callable[[str, Any], Any]) -> property:
    """An attribute of Paddle's Lamb that scripts assign to between steps."""

    def assign(optimizer: DistributedFusedLamb, value: Any) -> None:
        optimizer._change(replace(optimizer._settings, **{name: check(name, value)}))

    return property(lambda optimizer: getattr(optimizer._settings, name), assign)


class DistributedFusedLamb(Saving):
    """LAMB over all parameters in one op, with its state sharded over the ranks.

    It computes what `paddle.optimizer.Lamb(always_adapt=True)` does, and also broadcasts the
    parameters at the start, averages gradients over ranks, and skips non-finite steps. The
    arguments are those of `paddle.incubate.DistributedFusedLamb`, plus `group`.

    Args:
        learning_rate: A number or a scheduler.
        lamb_weight_decay: The decoupled weight decay.
        beta1: Decay rate of the first moment.
        beta2: Decay rate of the second moment.
        epsilon: Added to the root of the second moment.
        parameters: Parameters, or groups of them: dicts with `params` and optionally
            `learning_rate` (a multiplier), `weight_decay` and `exclude_from_weight_decay_fn`.
            Required in dygraph.
        grad_clip: A `paddle.nn.ClipGradByGlobalNorm`, which spans all groups and ranks.
        exclude_from_weight_decay_fn: Takes a parameter, and returns true to leave it undecayed.
        clip_after_allreduce: Whether to clip the reduced gradient, or each rank's own.
        is_grad_scaled_by_nranks: Pass True if the loss is divided by the number of ranks already.
            Gradients are then summed; by default they are averaged.
        alignment: Each parameter starts at a multiple of this many bytes, a power of two.
        use_master_param_norm: Whether a half parameter's norm is its float32 master's or its own.
        gradient_accumulation_steps: How many steps' gradients are summed for each update.
        use_master_acc_grad: Whether half gradients are accumulated in float32.
        nproc_per_node: Shards the state over this many consecutive ranks only, and repeats it
            on each such node.
        use_hierarchical_allreduce: With `nproc_per_node`, reduces within each node first.
        name: Unused, as in Paddle.
        group: The ranks that train together. By default all of them, as fleet divides them.
    """

    # Tells paddle.static.amp to hand over the loss scale and to read `_found_inf`.
    _supports_check_nan_inf = True

    _lamb_weight_decay = _setting("lamb_weight_decay", settings.number)
    _beta1 = _setting("beta1", settings.beta)
    _beta2 = _setting("beta2", settings.beta)
    _epsilon = _setting("epsilon", partial(settings.number, minimum=0))

    def __init__(
        self,
        learning_rate: float | LRScheduler = 0.001,
        lamb_weight_decay: float | None = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameters: Iterable[paddle.Tensor] | Iterable[Mapping[str, Any]] | None = None,
        grad_clip: paddle.nn.ClipGradByGlobalNorm | None = None,
        exclude_from_weight_decay_fn: Callable[[paddle.Tensor], bool] | None = None,
        clip_after_allreduce: bool = True,
        is_grad_scaled_by_nranks: bool | None = None,
        alignment: int | None = 128,
        use_master_param_norm: bool = True,
        gradient_accumulation_steps: int = 1,
        use_master_acc_grad: bool = True,
        nproc_per_node: int | None = None,
        use_hierarchical_allreduce: bool = False,
        name: str | None = None,
        group: Any = None,
    ) -> None:
        if not isinstance(learning_rate, LRScheduler):
            learning_rate = settings.number("learning_rate", learning_rate, minimum=0)
        flag = settings.flag
        self._settings = settings.Settings(
            float(learning_rate() if callable(learning_rate) else learning_rate),
            settings.number("lamb_weight_decay", lamb_weight_decay or 0.0),
            settings.beta("beta1", beta1),
            settings.beta("beta2", beta2),
            settings.number("epsilon", epsilon, minimum=0),
            settings.clip_norm(grad_clip),
            flag("clip_after_allreduce", clip_after_allreduce),
            flag("is_grad_scaled_by_nranks", is_grad_scaled_by_nranks or False),
            settings.alignment(alignment),
            flag("use_master_param_norm", use_master_param_norm),
            settings.integer("gradient_accumulation_steps", gradient_accumulation_steps, minimum=1),
            flag("use_master_acc_grad", use_master_acc_grad),
        )
        if parameters is None and in_dynamic_mode():
            raise ValueError("parameters is required in dygraph; pass model.parameters()")
        self._exclude_from_weight_decay_fn = exclude_from_weight_decay_fn
        entries = None if parameters is None else own_copy(parameters)
        self._groups = Groups(entries, self._settings, exclude_from_weight_decay_fn)
        # The base class sees one plain list: it would turn a group's decay into a regularizer.
        super().__init__(learning_rate, self._groups.parameters, grad_clip=grad_clip, name=name)
        self._parameter_list = self._groups.parameter_list()
        self._param_groups = self._groups.entries
        hierarchical = flag("use_hierarchical_allreduce", use_hierarchical_allreduce)
        _groups.resolve(group)  # which checks it
        self._grid = fleet.grid(group, self._groups.parameters or ())
        if self._grid.cuts_model:
            if not in_dynamic_mode():
                raise ValueError(
                    "fleet's mp_degree and pp_degree work only in dygraph. In a static graph, use "
                    "sharding.partition"
                )
            group = None  # norms span all parts
        self._ranks = ranks.connect(group, nproc_per_node, hierarchical)

        self._scale: Any = None
        self._found_inf: Any = None
        self._stop_update: Any = None
        self._trainer: DygraphTrainer | graph.GraphTrainer | None = None
        if in_dynamic_mode():
            self._trainer = DygraphTrainer(
                self._settings, self._ranks, _groups.resolve(group), self._grid, self._groups
            )
            if paddle.distributed.get_world_size() > 1:
                fleet.patch(DistributedFusedLamb)
            if (
                len(self._grid.replicas) > 1
                and self._trainer.handles["moment1"].place.is_cpu_place()
            ):
                data_parallel.take_over(self._current_parameters, self._grid.replicas)
        elif is_grad_scaled_by_nranks is None and self._ranks.size > 1 and not in_pir_mode():
            warnings.warn(
                "gradients are averaged over the ranks, where paddle.incubate.DistributedFusedLamb "
                "summed them. Pass is_grad_scaled_by_nranks=True if your loss is divided by the "
                "number of ranks already, and False otherwise",
                stacklevel=2,
            )

    @property
    def grad_norm(self) -> float:
        """The last step's global gradient norm: reduced and unscaled, before a clip of that."""
        return float(_host.view(self._started().handles["grad_norm"])[0])

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped because a gradient was not finite."""
        return int(_host.view(self._started().handles["skipped_steps"])[0])

    @outside_graph
    def step(self) -> None:
        """Updates the parameters from their gradients, in dygraph. Every rank must call it."""
        self._step(None)

    @outside_graph
    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Zeroes the gradients or, if `set_to_zero` is false, drops them."""
        self._dygraph("clear_grad").clear_grad(set_to_zero)

    def minimize(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> Any:
        """As for Paddle's optimizers. In a static graph, it can be called once."""
        if not in_dynamic_mode():
            self._require_unused()  # before the program gets a second backward pass
            self._follow_changes()
        else:
            self._current_parameters()  # whose gradients the base class collects
        return super().minimize(loss, startup_program, parameters, no_grad_set)

    def apply_gradients(self, params_grads: Sequence[tuple[Any, Any]]) -> list[Any]:
        """Updates with these gradients, or in a static graph adds the ops that do."""
        if in_dynamic_mode():
            self._step(by_parameter(params_grads))
            return []
        self._require_unused()
        self._follow_changes()
        params = self._parameter_list or graph.parameters_in_order()
        return self._append(
            graph.GraphTrainer(self._settings, self._ranks, self._groups, params, params_grads)
        )

    def _current_parameters(self) -> list[Any]:
        with suppress(ValueError, TypeError):  # the step raises these, on all ranks
            self._follow_changes()
        return self._groups.parameters or []

    def _add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Every rank must add the same."""
        entries = self._param_groups or []
        if entries and not isinstance(entries[0], Mapping):
            entries = [{"params": entries}]
        self._change(self._settings, [*entries, *own_copy([param_group])])

    def _follow_changes(self) -> None:
        """Scripts change the clip, the groups and the exclusion in place."""
        clip_norm = settings.clip_norm(self._grad_clip)
        if not (
            clip_norm == self._settings.clip_norm
            and self._groups.describes(self._param_groups, self._exclude_from_weight_decay_fn)
            and self._is_listed_in(self._groups)
        ):
            self._change(replace(self._settings, clip_norm=clip_norm))

    def _is_listed_in(self, groups: Groups) -> bool:
        """In a static graph `minimize` follows `_parameter_list`, which `paddle.Model` sets."""
        return not isinstance(self._trainer, DygraphTrainer) or groups.lists(self._parameter_list)

    def _change(self, new: settings.Settings, entries: list[Any] | None = None) -> None:
        if isinstance(self._trainer, graph.GraphTrainer):
            raise RuntimeError("in a static graph, change settings and groups before minimize")
        groups = Groups(entries or self._param_groups, new, self._exclude_from_weight_decay_fn)
        groups.require_all_of(self._groups)
        if not (self._is_listed_in(self._groups) or self._is_listed_in(groups)):
            raise ValueError(
                "_parameter_list no longer lists the parameters of _param_groups, which are what a "
                "step trains. Change those instead, or call _add_param_group"
            )
        self._settings, self._groups = new, groups
        self._parameter_list, self._param_groups = groups.parameter_list(), groups.entries
        self._dials.note_new()
        if self._trainer is not None:
            self._trainer.follow(new, groups)

    def _get_parameter(self, name: str, scope: Any = None) -> tuple[Any, Any]:
        """In a static graph, a parameter's tensor and its master's, which is None for float32."""
        if not isinstance(trainer := self._started(), graph.GraphTrainer):
            raise RuntimeError("_get_parameter is for a static graph")
        scope = static.global_scope() if scope is None else scope
        if (variable := scope.find_var(name)) is None:
            raise ValueError(f"the scope has no parameter '{name}'. Run the startup program first")
        return variable.get_tensor(), trainer.master_of(name, scope)

    def _require_unused(self) -> None:
        if self._trainer is not None:
            raise RuntimeError(
                "this optimizer is in use already, in dygraph or in a program. Create one for each "
                "call of minimize or partition, after paddle.enable_static()"
            )

    def _require_partitionable(self) -> None:
        self._require_unused()
        self._follow_changes()
        if not self._ranks.nshards == self._ranks.size == paddle.distributed.get_world_size():
            raise ValueError(
                "the mesh decides which ranks train together, so leave out the optimizer's group "
                "and nproc_per_node"
            )
        if not isinstance(self._scale, (float, type(None))):
            raise ValueError("in a partitioned program, the loss scale must be a number")

    def _apply_to_part(
        self,
        part: Part,
        replicas: ranks.Ranks,
        params: Sequence[Any],
        params_grads: Sequence[tuple[Any, Any]],
        pieces: Mapping[str, Any],
    ) -> None:
        """For the partitioner, whose gradients are terms of a single device's, to be summed."""
        self._ranks = replicas
        self._settings = replace(
            self._settings,
            clip_after_allreduce=True,
            is_grad_scaled_by_nranks=True,
        )
        fixed = (self._settings, replicas, self._groups)
        self._append(graph.GraphTrainer(*fixed, params, params_grads, part, pieces))

    def _append(self, trainer: graph.GraphTrainer) -> list[Any]:
        self.helper = LayerHelper(type(self).__name__)
        # The rate's dtype, which would otherwise follow the first parameter's or the loss's.
        self._dtype = core.DataType.FLOAT32 if in_pir_mode() else core.VarDesc.VarType.FP32
        self._create_global_learning_rate()
        skip = self._get_auxiliary_var("found_inf")
        result = trainer.append(self._global_learning_rate(), self._scale, skip)
        self._trainer = trainer
        self._found_inf, self._stop_update = result.found_inf, result.stop_update
        return [result.found_inf.get_defining_op() if in_pir_mode() else result.found_inf.op]

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> list[Any]:
        if in_dynamic_mode():
            return self.apply_gradients(params_grads)
        with static.program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads)

    def _set_scale(self, scale: Any) -> None:
        """Sets the loss scale that gradients are divided by, as on the stock class."""
        if isinstance(scale, (int, float)):
            scale = settings.number("scale", scale)
        if isinstance(self._trainer, DygraphTrainer):
            tensor = self._trainer.scalar(scale, "float32") if isinstance(scale, float) else scale
            self._trainer.set_scale(tensor)
        elif self._trainer is not None:
            raise RuntimeError("set the loss scale before minimize")
        self._scale = scale

    def _get_stop_update_var(self) -> Any:
        return self._stop_update if self._settings.gradient_accumulation_steps > 1 else False

    def _step(self, grads: dict[Any, Any] | None) -> None:
        # GradScaler leaves what this rank found here, and afterwards reads what all ranks found.
        found = self._get_auxiliary_var("found_inf")
        trainer, skip = self._dygraph("step"), None
        if found is not None and found is not self._found_inf:
            skip = trainer.flag(found)
        self._found_inf = trainer.step(self.get_lr(), skip, grads, self._follow_changes)
        self._set_auxiliary_var("found_inf", self._found_inf)

    def _dygraph(self, method: str) -> DygraphTrainer:
        if in_to_static_mode() and not in_dynamic_mode():
            raise RuntimeError(f"call {method} outside the function that to_static converts")
        if not (in_dynamic_mode() and isinstance(self._trainer, DygraphTrainer)):
            raise RuntimeError(f"{method} is for dygraph; in a static graph, call minimize")
        return self._trainer
