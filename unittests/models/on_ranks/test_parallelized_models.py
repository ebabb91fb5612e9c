"""PaddleNLP's models with Megatron's marks, on batches whose sizes vary."""

import pytest
from support.jobs import Job
from support.paddlenlp_models import BY_COLUMNS, BY_ROWS, DROPOUTS, FAMILIES, token_ids
from support.parallelized import assert_same_gradients, backward_both, twins

from paddle_ext import sharding

pytestmark = [pytest.mark.ranks(Job(2, "models")), pytest.mark.slow]


@pytest.mark.parametrize("name", ["Bert", "GPT", "Llama", "T5"])
def test_losses_and_gradients_are_those_of_one_device(name):
    def build():
        family = next(each for each in FAMILIES if each.name == name)
        model = family.build(**dict.fromkeys(DROPOUTS, 0.0))
        for path, param in model.named_parameters():
            if param.ndim == 2 and (layer := path.split(".")[-2]) in BY_COLUMNS + BY_ROWS:
                sharding.constrain(param, (None, "mp") if layer in BY_COLUMNS else ("mp", None))
        return model

    plain, model = twins(build)
    for shape in ((2, 8), (3, 5), (4, 6)):
        backward_both(plain, model, [[token_ids(*shape)]])
    assert_same_gradients(plain, model)
    _, open_sized = model.forward.reports
    assert {call.kind for call in open_sized.partition.collectives} == {"all_reduce"}
