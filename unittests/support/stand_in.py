"""A model in eager mode beside its converted twin."""

import numpy as np
import paddle

import paddle_ext


def tensor(*shape, seed=0):
    return paddle.to_tensor(np.random.default_rng([seed, *shape]).normal(size=shape), "float32")


def tensors_in(value):
    return [each for each in paddle.utils.flatten(value) if isinstance(each, paddle.Tensor)]


def assert_close(found, expected, message=""):
    assert type(found) is type(expected), message
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_close(list(found.values()), list(expected.values()), message)
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair, message)
    elif isinstance(expected, paddle.Tensor):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), message
        atol = 2e-5 * max(1, np.abs(expected.numpy()).max(initial=0))
        np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-4, atol, err_msg=message)
    else:
        assert found == expected, message


def loss_of(result):
    return sum((each * tensor(*each.shape, seed=1)).sum() for each in tensors_in(result))


class Twins:
    def __init__(self, build, **options):
        self.models = []
        for _ in range(2):
            paddle.seed(0)
            self.models.append(build())
        self.converted, self.eager = self.models
        paddle_ext.to_static(self.converted, **options)
        self.calls = 0

    @property
    def reports(self):
        return self.converted.forward.reports

    def both(self, action):
        return [action(model) for model in self.models]

    def call(self, *args, **kwargs):
        """Each draws from the same seed."""
        self.calls += 1
        results = self.both(lambda model: (paddle.seed(self.calls), model(*args, **kwargs))[1])
        assert_close(*results, f"result of call {self.calls}")
        frozen = [[each.stop_gradient for each in tensors_in(result)] for result in results]
        assert frozen[0] == frozen[1], f"stop_gradient in call {self.calls}"
        return results

    def backward(self, results):
        for result in results:
            if not (loss := loss_of(result)).stop_gradient:
                loss.backward()
        gradients = self.both(lambda model: [p.grad for p in model.parameters()])
        assert_close(*gradients, f"gradients after call {self.calls}")

    def step(self, *args, **kwargs):
        self.backward(self.call(*args, **kwargs))
