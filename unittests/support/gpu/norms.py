"""A case of support.norms on the device."""

import harness

from support.gpu.device import dtype_of


class Norm:
    """`offsets` misaligns the arrays that it names, and `frozen` inputs get no gradient."""

    def __init__(self, device, case, offsets=(), frozen=()):
        given = {**case.inputs(), "out_grad": case.out_grad}
        arrays = {name: device.put(values, name in offsets) for name, values in given.items()}
        self.results = {}
        for name, like in {"out": case.x, **case.inputs()}.items():
            if name not in frozen:
                key = name if name == "out" else f"{name}_grad"
                arrays[key] = device.empty(like.size, dtype_of(like), key in offsets)
                self.results[name] = arrays[key]
        spans = {name: array.span for name, array in arrays.items()}
        self.problem = (spans, case.x.shape[1], case.epsilon, case.kind == "layer_norm")
        self.workspace = device.empty(harness.norm_workspace_bytes(self.problem), "uint8")

    def launch(self):
        harness.normalize(self.problem, self.workspace.span, self.workspace.stream)

    def run(self):
        self.launch()
        return {name: array.read() for name, array in self.results.items()}
