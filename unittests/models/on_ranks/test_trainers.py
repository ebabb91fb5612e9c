"""A real Trainer saves and resumes."""

import os

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from support.jobs import Job
from support.modes import (
    assert_close,
    assert_same,
    with_adamw,
    with_amsgrad,
)
from support.parallelized import mesh_of
from support.ranks import RANK, SIZE, meet
from support.trainer_libraries import import_library

import paddle_ext
from paddle_ext import sharding


def on_ranks(sizes=(1, 2), libraries=("paddlenlp", "paddleformers")):
    """A process can import only one of the libraries."""
    jobs = (Job(size, name, {"TRAINER_LIBRARY": name}) for name in libraries for size in sizes)
    return pytest.mark.ranks(*jobs)


def in_each_format(sizes=(1, 2)):
    formats = [
        pytest.param(name, marks=on_ranks(sizes)) for name in ("plain", "unified_checkpoint")
    ]
    formats.append(pytest.param("flex_checkpoint", marks=on_ranks(sizes, ["paddleformers"])))
    return pytest.mark.parametrize("checkpoint_format", formats)


pytestmark = on_ranks()
LIBRARY = os.environ.get("TRAINER_LIBRARY")  # none in the process that starts the jobs
IS_FORMERS = LIBRARY == "paddleformers"
ROWS = list(np.random.default_rng(0).integers(3, 48, (32, 6)))

if LIBRARY:
    trainers, models = import_library(LIBRARY)
    if SIZE > 1:
        fleet.init(is_collective=True)  # as TrainingArguments does, unless the ranks have met


def format_options(name):
    if not IS_FORMERS:
        return {"unified_checkpoint": name == "unified_checkpoint"}
    if name == "flex_checkpoint":
        return {}  # the default
    name = {"plain": "sharding_io"}.get(name, name)
    formats = {"save_checkpoint_format": name, "load_checkpoint_format": name}
    return {**formats, "save_to_hf": False, "convert_from_hf": False}


def add_dropout(model):
    dropout = paddle.nn.Dropout(0.2)
    embedding = next(layer for layer in model.sublayers() if isinstance(layer, paddle.nn.Embedding))
    embedding.register_forward_post_hook(lambda layer, inputs, output: dropout(output))


def build(rule, folder, checkpoint_format, *, seed=0, cls=None, prepare=None, **options):
    arguments = trainers.TrainingArguments(
        output_dir=str(folder),
        max_steps=5,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=2,
        device="cpu",
        report_to=["none"],
        disable_tqdm=True,
        remove_unused_columns=False,
        seed=1,
        sharding="",
        **format_options(checkpoint_format),
        **{"amp_master_grad": False, **options},
    )
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    eager = {"_attn_implementation": "eager", "fuse_rms_norm": False} if IS_FORMERS else {}
    paddle.seed(seed)
    with paddle.utils.unique_name.guard():
        config = models.LlamaConfig(
            vocab_size=48, num_hidden_layers=1, num_key_value_heads=2, **sizes, **eager
        )
        model = models.LlamaForCausalLM(config)
    (prepare or add_dropout)(model)
    rate = paddle.optimizer.lr.StepDecay(0.05, 1, 0.8)
    return trainers.Trainer(
        model=model,
        args=arguments,
        train_dataset=ROWS,
        data_collator=lambda rows: {
            key: paddle.to_tensor(np.stack(rows)) for key in ("input_ids", "labels")
        },
        optimizers=((cls or rule.build)(rate, parameters=model.parameters()), rate),
    )


def train(trainer, resume_from=None, *, attach=True, steps=(3, 4, 5)):
    """The losses of those steps, and the last weights."""
    logged = {}

    class LossLog(trainers.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                logged[state.global_step] = logs["loss"]

    if attach:
        trainer.optimizer.attach(trainer)
    trainer.add_callback(LossLog())
    with paddle.utils.unique_name.guard():
        trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
    meet()
    losses = np.array([logged[step] for step in steps])
    return [losses, *(param.numpy() for param in trainer.model.parameters())]


@in_each_format()
@with_amsgrad
def test_resumes_as_the_unbroken_run(rule, checkpoint_format, folder):
    unbroken = train(build(rule, folder / "first", checkpoint_format))
    resumed = build(rule, folder / "second", checkpoint_format, seed=9)
    assert_same(train(resumed, folder / "first/checkpoint-2"), unbroken)


def test_amp_master_grad_trains_and_resumes(rule, folder):
    """On the CPU, Paddle casts nothing itself, but it does keep the gradients in main_grad."""

    steps = 1 if IS_FORMERS else 2  # which accumulates only on a GPU

    def last_linear(trainer):
        return next(one for name, one in trainer.model.named_sublayers() if "down_proj" in name)

    def start(name, seed=0, *, half, **options):
        trainer = build(
            rule, folder / name, "plain", seed=seed, gradient_accumulation_steps=steps, **options
        )
        if half:
            layer = last_linear(trainer).to(dtype="bfloat16")
            layer.forward = lambda x: x @ layer.weight.astype("float32")
        return trainer

    amp = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
    plain = train(start("plain", half=False))
    assert_close(train(start("float32", half=False, **amp)), plain, atol=1e-4)
    first = start("first", half=True, **amp)
    unbroken = train(first)
    assert last_linear(first).weight.main_grad.dtype == paddle.float32
    assert_close(unbroken[:1], plain[:1], atol=0.02)
    assert_same(
        train(start("second", 9, half=True, **amp), folder / "first/checkpoint-2"), unbroken
    )


@in_each_format()
def test_without_attach_it_resumes_or_fails_at_the_first_save(rule, checkpoint_format, folder):
    is_flex = checkpoint_format == "flex_checkpoint"
    options = {"replicate_saved_into_local": True} if is_flex else {}
    first = build(rule, folder / "first", checkpoint_format, **options)
    if is_flex and SIZE == 1:
        fleet.init(is_collective=True)
    if is_flex or (checkpoint_format, SIZE) == ("plain", 1):
        unbroken = train(first, attach=False)
        resumed = build(rule, folder / "second", checkpoint_format, seed=9)
        assert_same(train(resumed, folder / "first/checkpoint-2", attach=False), unbroken)
        return
    first.args.max_steps = 2  # so the ranks that are not asked have nothing left to wait for
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"Call optimizer\.attach\(trainer\)"):
            first.train()
    else:
        first.train()
    meet()


# On one rank, PaddleFormers' sampler seeds Paddle anew in each epoch.
@on_ranks(libraries=["paddlenlp"])
@pytest.mark.parametrize("steps_in_epoch", [2, 3])
def test_resumes_at_the_end_of_an_epoch_and_within_a_later_one(rule, steps_in_epoch, folder):
    def start(name, seed):
        trainer = build(rule, folder / name, "plain", seed=seed)
        trainer.train_dataset = ROWS[: 2 * SIZE * steps_in_epoch]
        return trainer

    unbroken = train(start("first", 0), steps=[5])
    assert_same(train(start("second", 9), folder / "first/checkpoint-4", steps=[5]), unbroken)


def test_the_only_checkpoint_is_not_rotated_away_before_the_next_is_whole(
    rule, folder, monkeypatch
):
    trainer = build(rule, folder, "plain", save_total_limit=1)
    save = trainer.optimizer.save

    def save_once(*arguments):
        if trainer.state.global_step > 2:
            raise OSError("the disk is full")
        save(*arguments)

    monkeypatch.setattr(trainer.optimizer, "save", save_once)
    with pytest.raises(OSError, match="the disk is full"):
        train(trainer)
    meet()
    with pytest.raises(FileNotFoundError, match="a save that was cut short"):
        train(build(rule, folder / "second", "plain", seed=9), folder / "checkpoint-4")
    resumed = train(build(rule, folder / "second", "plain", seed=9), folder / "checkpoint-2")
    assert_same(resumed, train(build(rule, folder / "unbroken", "plain")))


@with_adamw
def test_a_run_of_paddles_optimizer_is_taken_over(rule, folder):
    train(build(rule, folder / "first", "plain", seed=5))  # an earlier run, whose files stay there
    stock = train(build(rule, folder / "first", "plain", cls=rule.build_stock), attach=False)
    ours = train(build(rule, folder / "second", "plain", seed=9), folder / "first/checkpoint-2")
    np.testing.assert_allclose(ours[0], stock[0], rtol=1e-4)


@in_each_format(sizes=[2])  # one rank has all experts
def test_a_trainer_that_would_lose_experts_is_refused(rule, checkpoint_format, folder):
    trainer = build(rule, folder, checkpoint_format)
    trainer.model.parameters()[-1].no_sync = RANK == 1
    with pytest.raises(ValueError, match="experts"):
        trainer.optimizer.attach(trainer)


@on_ranks(sizes=[2])
@pytest.mark.parametrize("frozen", [False, True])
def test_experts_resume(rule, frozen, folder):
    def start(name, seed):
        def with_an_expert(rate, parameters):
            expert = parameters[-1]
            expert.set_value(expert * (1 + RANK))
            expert.no_sync, expert.stop_gradient = True, frozen
            trained = [param for param in parameters if not param.stop_gradient]
            return rule.build(rate, parameters=trained)

        trainer = build(rule, folder / name, "plain", seed=seed, cls=with_an_expert)
        trainer.args.use_expert_parallel = True
        return trainer

    unbroken = train(start("first", 0))
    assert_same(train(start("second", 9), folder / "first/checkpoint-2"), unbroken)


def build_parallelized(folder, dp, seed=0, **options):
    def prepare(model):
        for name, param in model.named_parameters():
            if param.ndim == 2:
                by_rows = any(each in name for each in ("o_proj", "down_proj", "embed"))
                sharding.constrain(param, ("mp", None) if by_rows else (None, "mp"))
        sharding.parallelize(model, mesh_of(dp), "dp", shard_parameters=dp > 1)

    cls = paddle_ext.DistributedFusedAdamW
    return build(None, folder, "plain", seed=seed, cls=cls, prepare=prepare, **options)


@pytest.mark.slow
@on_ranks(sizes=[2], libraries=["paddlenlp"])
def test_sharded_parameters_train_as_data_parallel_does_and_are_saved_whole(folder):
    cls, options = paddle_ext.DistributedFusedAdamW, {"gradient_accumulation_steps": 2}
    plain = build(None, folder / "plain", "plain", cls=cls, prepare=lambda _: 0, **options)
    sharded = build_parallelized(folder / "sharded", dp=2, recompute=True, **options)
    assert_close(train(sharded)[:1], train(plain)[:1], atol=1e-3)
    found, expected = (
        paddle.load(str(folder / name / "checkpoint-2/model_state.pdparams"), return_numpy=True)
        for name in ("sharded", "plain")
    )
    assert_close([found[name] for name in expected], list(expected.values()), atol=2e-3)


@pytest.mark.ranks(
    Job(2, "paddlenlp", {"TRAINER_LIBRARY": "paddlenlp"}),
    pytest.param(
        Job(2, "paddleformers", {"TRAINER_LIBRARY": "paddleformers"}), marks=pytest.mark.slow
    ),
)
def test_a_parallelized_model_trains_as_on_one_device_and_resumes(folder):
    first, seen = build_parallelized(folder / "first", dp=1), []
    first.model.register_forward_pre_hook(
        lambda layer, args, options: seen.append(options), with_kwargs=True
    )
    unbroken = train(first, steps=(1, 2, 3, 4, 5))
    alone = build(None, folder / "alone", "plain", cls=paddle.optimizer.AdamW, prepare=lambda _: 0)
    for inputs, expected in zip(seen, unbroken[0], strict=True):
        loss = alone.model(**inputs)[0]
        np.testing.assert_allclose(loss.item(), expected, rtol=1e-3)
        loss.backward()
        alone.optimizer.step(), alone.optimizer.clear_grad(), alone.lr_scheduler.step()
    resumed = train(build_parallelized(folder / "second", 1, seed=9), folder / "first/checkpoint-2")
    assert_same(resumed, [unbroken[0][2:], *unbroken[1:]])
