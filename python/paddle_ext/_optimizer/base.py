"""The class that all of our optimizers derive from."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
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

from .arguments import checks
from .arguments.groups import by_parameter, has_main_grad
from .changes import ChangeableOptimizer
from .checkpoint import load, save
from .checkpoint import state_dict as dicts
from .checkpoint.run import Run
from .distributed import grid, ranks
from .distributed.layout import layout_of
from .distributed.placement import Part
from .integrations import trainers, wrappers
from .modes.dygraph import DygraphMode
from .modes.graph import GraphMode, parameters_in_order
from .reduction.sharded import ShardedGradients


class FusedOptimizer(ChangeableOptimizer):
    """Applies a `Rule` to all parameters in one op, with the state sharded over the ranks."""

    # Tells paddle.static.amp to hand over the loss scale and to read `_found_inf`.
    _supports_check_nan_inf = True

    def __init__(
        self,
        *arguments: Any,
        nproc_per_node: int | None,
        use_hierarchical_allreduce: bool,
        group: Any,
        **options: Any,
    ) -> None:
        """The arguments that are not about the ranks are those of `ChangeableOptimizer`."""
        super().__init__(*arguments, **options)
        hierarchical = checks.flag("use_hierarchical_allreduce", use_hierarchical_allreduce)
        _groups.resolve(group)  # which checks it
        self._grid = grid.find(group, self._groups.parameters or ())
        if self._grid.cuts_model:
            if not in_dynamic_mode():
                raise ValueError(
                    "fleet's mp_degree and pp_degree work only in dygraph. In a static graph, use "
                    "sharding.partition"
                )
            group = None  # norms span all parts
        self._ranks = ranks.connect(group, nproc_per_node, hierarchical)
        if self._settings.shard_gradients and not in_dynamic_mode():
            raise ValueError("shard_gradients=True works only in dygraph and with to_static")
        if self._settings.shard_gradients and self._ranks.nshards != self._ranks.size:
            raise ValueError(
                "shard_gradients=True divides among all ranks; leave out nproc_per_node"
            )
        if self._settings.shard_gradients:
            # Paddle's alias is a cycle, in which a dropped optimizer would go on taking gradients.
            proxy: Any = weakref.proxy(self)
            self.clear_gradients = partial(type(self).clear_grad, proxy)

        self._scale: Any = None
        self._found_inf: Any = None
        self._stop_update: Any = None
        self._is_unscaled = False
        if in_dynamic_mode():
            parent = _groups.resolve(group)
            self._mode = DygraphMode(self._settings, self._ranks, parent, self._grid, self._groups)
            wrappers.patch_scaler(FusedOptimizer)
            if paddle.distributed.get_world_size() > 1:
                wrappers.patch_fleet(FusedOptimizer)
            if len(self._grid.replicas) > 1:
                wrappers.take_over_data_parallel(self._current_groups, self._grid.replicas)
                for layout in filter(None, map(layout_of, self._groups.parameters or ())):
                    layout.is_averaged_in_step = True

    @property
    def grad_norm(self) -> float:
        """The last step's global gradient norm, after unscaling and before the global clip."""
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
        if in_dynamic_mode() and self._sharded_gradients():
            trained = {id(param) for param in self._parameter_list if not param.stop_gradient}
            if no_grad_set or (parameters and trained - set(map(id, parameters))):
                raise ValueError("with shard_gradients=True, minimize cannot leave parameters out")
            self.step()
            return [], []
        if in_dynamic_mode():
            # Whose gradients Paddle's class collects.
            if any(map(has_main_grad, self._current_groups().parameters or ())):
                raise ValueError("minimize does not see the gradients in main_grad; call step")
        else:
            self._prepare_for_graph()  # before the program gets a second backward pass
        return super().minimize(loss, startup_program, parameters, no_grad_set)

    def apply_gradients(self, params_grads: Sequence[tuple[Any, Any]]) -> list[Any]:
        """Updates with these gradients, or in a static graph adds the ops that do."""
        if in_dynamic_mode():
            if self._sharded_gradients():
                raise ValueError("with shard_gradients=True, call step in place of apply_gradients")
            self._step(by_parameter(params_grads))
            return []
        self._prepare_for_graph()
        params = self._parameter_list or parameters_in_order()
        return self._append(params, params_grads)

    def save(
        self,
        folder: str | os.PathLike[str],
        model: paddle.nn.Layer | None = None,
        scaler: paddle.amp.GradScaler | None = None,
    ) -> None:
        """Saves weights, optimizer state and generators, atomically. Every rank must call it.

        With `model`, tensors are saved under its structured names, frozen weights and buffers too.
        With `scaler`, so is its dynamic loss scale.
        """
        save.save(*self._open(folder, scaler), model)

    def load(
        self,
        folder: str | os.PathLike[str],
        model: paddle.nn.Layer | None = None,
        scaler: paddle.amp.GradScaler | None = None,
        *,
        recut: bool = False,
    ) -> None:
        """Loads what `save` wrote, from any number of ranks. Every rank must call it.

        With `model`, tensors match by its structured names; otherwise by position and shape. A
        checkpoint that is damaged or does not fit raises, and leaves the live state untouched.
        `recut` allows another `mp_degree` of fleet's, if each shard is a plain slice of its tensor.
        """
        with _host.editing():
            load.load(*self._open(folder, scaler), model, recut=recut)
        if isinstance(self._mode, DygraphMode):
            self._mode.compare_weights_next()

    def attach(self, trainer: Any) -> None:
        """Makes a Trainer of PaddleNLP or PaddleFormers save and resume through `save` and `load`.

        Every rank must call it, before `trainer.train()`.
        """
        trainers.Attachment(self, self._everyone(), trainer)

    def sharded_state_dict(self, model_sharded_state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """This rank's share, for `paddle.distributed.save_state_dict` and `load_state_dict`.

        It takes `model.sharded_state_dict()`. The tensors are views of the live state, in dygraph.
        """
        if not isinstance(mode := self._started(), DygraphMode):
            raise RuntimeError("sharded_state_dict is for dygraph; use optimizer.save and load")
        if self._grid.division:
            dicts.refuse_parts(mode.config, "sharded_state_dict")
        self._refresh_if_alone()
        return dicts.export_sharded(mode.shard(), model_sharded_state_dict)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's share of the state, under the keys of Paddle's own optimizer."""
        config = self._started().config
        trainers.refuse_unattached(is_whole=config.ranks.nshards == 1 and config.part is None)
        state = self._own_state_dict()
        if self._ranks.nshards > 1:
            warnings.warn(
                f"this state_dict holds one of {self._ranks.nshards} shards. To resume, keep every "
                "rank's own, or use optimizer.save and optimizer.load",
                stacklevel=2,
            )
        return state

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes this rank's `state_dict`, or a whole one: a single process's or Paddle's own."""
        dicts.refuse_parts(self._started().config, "set_state_dict")
        with _host.editing():
            if isinstance(self._mode, DygraphMode):
                self._current_groups()
                self._mode.refresh()
            dicts.restore(self._run(), state_dict)

    load_state_dict = set_state_dict

    def _own_state_dict(self) -> dict[str, Any]:
        dicts.refuse_parts(self._started().config, "state_dict")
        self._refresh_if_alone()
        return dicts.export(self._run())

    def _run(self, scaler: Any = None) -> Run:
        return Run(
            shard=self._started().shard(),
            grid=self._grid,
            scheduler=self._learning_rate if isinstance(self._learning_rate, LRScheduler) else None,
            hyperparameters=list(self._hyperparameters()),
            history=self._history,
            current_groups=self._current_groups,
            loss_scale=self._scale,
            scaler=scaler,
        )

    def _open(self, folder: str | os.PathLike[str], scaler: Any) -> tuple[Path, Run]:
        """Collective. A bad argument raises on all ranks."""
        if isinstance(self._mode, DygraphMode):
            self._mode.refresh_together(self._follow_changes)
        return self._everyone().together(lambda: (Path(folder), self._run(scaler)))

    def _refresh_if_alone(self) -> None:
        """Laying the state out again is collective, and scripts ask only one rank for a dict."""
        if isinstance(self._mode, DygraphMode) and self._ranks.size == 1:
            self._mode.refresh()

    def _started(self) -> DygraphMode | GraphMode:
        if self._mode is None:
            raise RuntimeError("there is no state yet: call minimize, and run the startup program")
        return self._mode

    def _everyone(self) -> ranks.Ranks:
        return self._started().config.everyone

    def _dygraph(self, method: str) -> DygraphMode:
        if in_to_static_mode() and not in_dynamic_mode():
            raise RuntimeError(f"call {method} outside the function that to_static converts")
        if not (in_dynamic_mode() and isinstance(self._mode, DygraphMode)):
            raise RuntimeError(f"{method} is for dygraph; in a static graph, call minimize")
        return self._mode

    def _sharded_gradients(self) -> ShardedGradients | None:
        return self._mode.sharded_gradients if isinstance(self._mode, DygraphMode) else None

    def _shards_to_unscale(self) -> list[Any]:
        """Collective. For a `GradScaler`, the gradients that it cannot find on the parameters."""
        if (sharded := self._sharded_gradients()) is None:
            return []
        sharded.collect()
        self._is_unscaled = True
        return list(sharded.shards.values())

    def _step(self, grads: dict[Any, Any] | None) -> None:
        # GradScaler leaves what this rank found here, and afterwards reads what all ranks found.
        found = self._get_auxiliary_var("found_inf")
        mode, skip = self._dygraph("step"), None
        if found is not None and found is not self._found_inf:
            if mode.sharded_gradients and not self._is_unscaled:
                raise ValueError(
                    "this loss scaler, such as fleet's, cannot unscale the gradients of "
                    "shard_gradients=True. Use a plain paddle.amp.GradScaler"
                )
            skip = mode.flag(found)
        self._is_unscaled = False
        self._found_inf = mode.step(self.get_lr(), skip, grads, self._follow_changes)
        self._set_auxiliary_var("found_inf", self._found_inf)

    def _prepare_for_graph(self) -> None:
        if self._mode is not None:
            raise RuntimeError(
                "this optimizer is in use already, in dygraph or in a program. Create one for each "
                "call of minimize or partition, after paddle.enable_static()"
            )
        self._follow_changes()

    def _append(self, *arguments: Any) -> list[Any]:
        """Takes the last arguments of `GraphMode`."""
        mode = GraphMode(self._settings, self._ranks, self._groups, *arguments)
        self.helper = LayerHelper(type(self).__name__)
        # The rate's dtype, which would otherwise follow the first parameter's or the loss's.
        self._dtype = core.DataType.FLOAT32 if in_pir_mode() else core.VarDesc.VarType.FP32
        self._create_global_learning_rate()
        skip = self._get_auxiliary_var("found_inf")
        result = mode.append(self._global_learning_rate(), self._scale, skip)
        self._mode, self._found_inf, self._stop_update = mode, result.found_inf, result.stop_update
        return [result.found_inf.get_defining_op() if in_pir_mode() else result.found_inf.op]

    # The partitioner calls these two.

    def _require_partitionable(self) -> None:
        self._prepare_for_graph()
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
        """The gradients are terms of a single device's, to be summed."""
        self._ranks = replicas
        self._settings = replace(
            self._settings, clip_after_allreduce=True, is_grad_scaled_by_nranks=True
        )
        self._append(params, params_grads, part, pieces)

    # Paddle, and scripts for its DistributedFusedLamb, call the rest.

    def _apply_optimize(
        self, loss: Any, startup_program: Any, params_grads: Any, param_group_idx: int = 0
    ) -> list[Any]:
        if in_dynamic_mode():
            return self.apply_gradients(params_grads)
        with static.program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads)

    def _get_parameter(self, name: str, scope: Any = None) -> tuple[Any, Any]:
        """In a static graph, a parameter's tensor and its master's, which is None for float32."""
        if not isinstance(mode := self._started(), GraphMode):
            raise RuntimeError("_get_parameter is for a static graph")
        scope = static.global_scope() if scope is None else scope
        if (variable := scope.find_var(name)) is None:
            raise ValueError(f"the scope has no parameter '{name}'. Run the startup program first")
        return variable.get_tensor(), mode.master_of(name, scope)

    def _set_scale(self, scale: Any) -> None:
        """Sets the loss scale that gradients are divided by."""
        if isinstance(scale, (int, float)):
            scale = checks.number("scale", scale)
        if isinstance(self._mode, DygraphMode):
            self._mode.set_scale(scale)
        elif self._mode is not None:
            raise RuntimeError("set the loss scale before minimize")
        self._scale = scale

    def _get_stop_update_var(self) -> Any:
        return self._stop_update if self._settings.gradient_accumulation_steps > 1 else False
