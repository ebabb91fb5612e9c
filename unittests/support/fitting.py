"""paddle.Model with our optimizer, on any number of ranks."""

import numpy as np
import paddle
import paddle.distributed as dist

from support.modes import Session, batch, mlp


class Fitting(Session):
    def __init__(self, rule, mode, dtype="float32", **options):
        super().__init__(mode)
        with self.build(), self.running():
            network = mlp()
            if self.eager:
                network.insert(1, paddle.nn.Dropout(0.2))
                network.unused = paddle.nn.Identity()
                network.unused.weight = self.parameter(np.ones(300), dtype)
            spec = paddle.static.InputSpec
            self.model = paddle.Model(
                network, [spec([None, 6], name="x")], [spec([None, 3], name="y")]
            )
            optimizer = rule.ours(paddle.optimizer.lr.StepDecay(0.05, 1, 0.8), **options)
            self.model.prepare(optimizer(network.parameters()), _mean_square)

    def fit(self, **options):
        """Each step's loss."""
        log, rows = _LossLog(), [(x, x[:3]) for x in batch(0, 6 * dist.get_world_size())]
        with self.running():
            self.model.fit(
                _Rows(rows), batch_size=2, shuffle=False, verbose=0, callbacks=[log], **options
            )
        return log.losses

    def call(self, name, *args, **kwargs):
        with self.running():
            return getattr(self.model, name)(*args, **kwargs)


def _mean_square(out, y):
    return (out - y).square().mean()


class _Rows(list, paddle.io.Dataset):
    pass


class _LossLog(paddle.callbacks.Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, step, logs):
        self.losses.append(np.ravel(logs["loss"])[0])
