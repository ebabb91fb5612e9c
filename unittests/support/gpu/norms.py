"""A case of support.norms on the device."""

import harness

from support.gpu.device import dtype_of

MATRICES = ("x", "out_grad", "out")


class Norm:
    """`offsets` misaligns the arrays that it names, `frozen` inputs get no gradient, and the case's
    rows come `repeats` times."""

    def __init__(self, device, case, offsets=(), frozen=(), repeats=1):
        def times(name):
            return repeats if name in MATRICES else 1

        given = {**case.inputs(), "out_grad": case.out_grad}
        arrays = {n: device.repeat(values, times(n), n in offsets) for n, values in given.items()}
        self.results = {}
        for name, like in {"out": case.x, **case.inputs()}.items():
            if name not in frozen:
                key = name if name == "out" else f"{name}_grad"
                arrays[key] = device.empty(like.size * times(name), dtype_of(like), key in offsets)
                self.results[name] = arrays[key]
        spans = {name: array.span for name, array in arrays.items()}
        self.problem = (spans, case.x.shape[1], case.epsilon, case.kind == "layer_norm")
        self.workspace = device.empty(harness.norm_workspace_bytes(self.problem), "uint8")

    def forward(self):
        harness.norm_forward(self.problem, self.workspace.span, self.workspace.stream)

    def backward(self):
        harness.norm_backward(self.problem, self.workspace.span, self.workspace.stream)

    def launch(self):
        self.forward()
        self.backward()

    def run(self):
        self.launch()
        return {name: array.read() for name, array in self.results.items()}
