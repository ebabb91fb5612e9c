"""Paddle's fused attention ops and their gradients, written with ops that the CPU has.

As on a GPU, dropout's mask follows from the seed and from each score's place among the op's own.
"""

import math

import paddle

_FLASH_NAMES = {
    "query": "q",
    "key": "k",
    "value": "v",
    "bias": "attn_mask",
    "output": "out",
    "output_grad": "out_grad",
    "seed_and_offset": "seed_offset",
}


class _Attention:
    def __init__(self, given, attrs):
        given = {_FLASH_NAMES.get(name, name): value for name, value in given.items()}
        self.given, self.group = given, given["q"].shape[2] // given["k"].shape[2]
        self.q = _heads_first(given["q"]) / math.sqrt(given["q"].shape[3])
        self.k, self.v = (_heads_first(given[n]).repeat_interleave(self.group, 1) for n in "kv")
        scores = paddle.matmul(self.q, self.k, transpose_y=True)
        self.sums = scores.logsumexp(-1)
        if given.get("attn_mask") is not None:
            scores += given["attn_mask"]
        self.weights = paddle.nn.functional.softmax(scores)
        self.seed = given.get("fixed_seed_offset", given.get("seed_offset"))
        if self.seed is None:
            self.seed = paddle.zeros([2], "int64")
        self.kept = paddle.ones_like(scores)
        if attrs.get("dropout"):
            places = paddle.arange(math.prod(scores.shape), dtype="float64").reshape(scores.shape)
            noise = ((places + 1) * (self.seed[0].astype("float64") + 0.5) * 1234.5).sin()
            self.kept = (noise > 0).astype("float64")

    def forward(self):
        out = _heads_first((self.weights * self.kept) @ self.v)
        saved = {"softmax_lse": self.sums, "seed_offset": self.seed, "seed_and_offset": self.seed}
        return {"out": out, "output": out, **saved}

    def backward(self):
        def of_shared_heads(grad):
            return _heads_first(grad.unflatten(1, [-1, self.group]).sum(2))

        out = _heads_first(self.given["out_grad"])
        weights = paddle.matmul(out, self.v, transpose_y=True) * self.kept
        scores = self.weights * (weights - (weights * self.weights).sum(-1, keepdim=True))
        grads = {
            "q": _heads_first(scores @ self.k) / math.sqrt(self.q.shape[3]),
            "k": of_shared_heads(paddle.matmul(scores, self.q, transpose_x=True)),
            "v": of_shared_heads(paddle.matmul(self.weights * self.kept, out, transpose_x=True)),
        }
        grads |= {"query": grads["q"], "key": grads["k"], "value": grads["v"], "bias": scores}
        return {f"{name}_grad": grad for name, grad in grads.items()}


def _heads_first(x):
    return x.transpose([0, 2, 1, 3])


KINDS = ("flash_attn", "flash_attn_v3", "memory_efficient_attention")
STAND_INS = {
    **dict.fromkeys(KINDS, lambda *op: _Attention(*op).forward()),
    **{f"{kind}_grad": lambda *op: _Attention(*op).backward() for kind in KINDS},
}
