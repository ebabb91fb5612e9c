from paddle_ext import _pir


def test_trace_has_the_expected_norms(family):
    traced = family.trace()
    kinds = [_pir.kind(op) for op in _pir.walk(traced.main_program.global_block())]
    assert kinds.count("rsqrt") + kinds.count("layer_norm") == family.norms
