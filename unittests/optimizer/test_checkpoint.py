"""save and load on one rank. on_ranks/ covers other world sizes."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys

import paddle
import pytest
import safetensors
from support import ROOT, reference
from support.modes import (
    LAMB,
    Run,
    Session,
    Training,
    assert_close,
    assert_same,
    batch,
    mixed,
    randoms,
    with_adamw,
    with_amsgrad,
)

FORMAT_1 = ROOT / "unittests" / "data" / "checkpoint_format_1"


def shard_file(folder):
    (file,) = folder.glob("shards-*/*.safetensors")
    return file


@pytest.mark.parametrize("half", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "accumulation",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"gradient_accumulation_steps": 2, "use_master_acc_grad": False},
    ],
)
def test_five_steps_save_load_five_steps_equal_ten(rule, mode, half, accumulation, tmp_path):
    dtypes = mixed(half)
    first = rule.run(mode, randoms(0, dtypes), dtypes, clip=1.0, **accumulation).train(range(5))
    first.call("save", tmp_path)
    second = rule.run(mode, randoms(9, dtypes), dtypes, clip=1.0, alignment=8, **accumulation)
    second.call("load", str(tmp_path))
    assert second.call("grad_norm") == first.call("grad_norm")
    assert_same(second.train(range(5, 10)).state(), first.train(range(5, 10)).state())


@pytest.mark.parametrize("saver", ["dygraph", "pir", "old_ir"])
@with_amsgrad
def test_loads_in_another_mode_with_its_scheduler(rule, saver, native_mode, tmp_path):
    def start(mode):
        schedule = paddle.optimizer.lr.LinearWarmup(
            paddle.optimizer.lr.StepDecay(0.05, 1, 0.7), 2, 0.0, 0.05
        )
        # A static optimizer finds the parameters by itself.
        return Training(
            mode, lambda params: rule.ours(schedule)(params if mode == "dygraph" else None)
        )

    def train(run, seeds):
        for seed in seeds:
            run.step(batch(seed))
            run.optimizer._learning_rate.step()

    first, second = start(saver), start(native_mode)
    train(first, range(4))
    with first.running():
        first.optimizer.save(tmp_path)
    with second.running():
        second.optimizer.load(tmp_path)
    for run in (first, second):
        train(run, range(4, 7))
    assert_close(second.weights(), first.weights())


class Net(paddle.nn.Layer):
    def __init__(self, reverse=False):
        super().__init__()
        for name in sorted(["first", "second", "frozen"], reverse=reverse):
            setattr(
                self, name, paddle.nn.Linear(6, 6, paddle.ParamAttr(trainable=name != "frozen"))
            )
        self.norm = paddle.nn.BatchNorm1D(6)
        self.tied = self.first.weight
        if paddle.in_dynamic_mode():
            self.register_buffer("seen", paddle.randint(0, 99, [2]))

    def forward(self, x):
        return self.second(self.norm(self.frozen(self.first(x)))).square().mean()


def step(model, optimizer, seed):
    model(paddle.to_tensor(batch(seed))).backward()
    optimizer.step()
    optimizer.clear_grad()


@with_adamw
def test_with_a_model_names_match_and_everything_is_included(rule, tmp_path):
    first, second = Net(), Net(reverse=True)
    heads = [paddle.create_parameter([2], "float32") for _ in range(2)]
    saver = rule.ours()([*(p for p in first.parameters() if p.trainable), heads[0]])
    loader = rule.ours()(
        [{"params": second.parameters()[:3]}, {"params": [*second.parameters()[3:], heads[1]]}]
    )
    step(first, saver, 0)
    saver.save(tmp_path, first)
    loader.load(tmp_path, model=second)
    step(first, saver, 1)
    step(second, loader, 1)
    for name, tensor in first.state_dict().items():
        assert_same([second.state_dict()[name].numpy()], [tensor.numpy()])
    assert_same([heads[1].numpy()], [heads[0].numpy()])


def test_state_dict_hook_that_copies_is_bypassed(rule, tmp_path):
    first, second = Net(), Net()
    for model in (first, second):
        model.register_state_dict_hook(lambda state: {name: t.clone() for name, t in state.items()})
    rule.ours()(first.second.parameters()).save(tmp_path, first)
    rule.ours()(second.second.parameters()).load(tmp_path, second)
    assert_same([second.frozen.weight.numpy()], [first.frozen.weight.numpy()])


def test_moments_of_a_parameter_that_is_now_frozen_warn(rule, tmp_path):
    rule.run("dygraph", randoms(0)).train([1]).optimizer.save(tmp_path)
    with pytest.warns(
        UserWarning, match="moments for 1 tensors that this optimizer does not train"
    ):
        rule.run("dygraph", randoms(0), attrs={3: {"trainable": False}}).optimizer.load(tmp_path)


def test_with_a_model_in_a_static_graph(rule, tmp_path):
    eager = Net()
    del eager.seen
    optimizer = rule.ours()(eager.parameters())
    step(eager, optimizer, 0)
    optimizer.save(tmp_path, eager)
    session = Session("pir")
    with session.build():
        model = Net(reverse=True)
        loader = rule.ours()(None)
        loader.minimize(model(session.input("x", batch(0))))
    session.start()
    with session.running():
        loader.load(tmp_path, model)
    session.fetch([], {"x": batch(1)})
    step(eager, optimizer, 1)
    for name in ("frozen.weight", "second.weight", "norm._mean"):
        assert_close(
            [session.read(model.state_dict()[name])], [eager.state_dict()[name].numpy()], atol=1e-5
        )


@with_amsgrad
def test_parameter_that_was_frozen_starts_with_a_fresh_state(rule, tmp_path):
    dtypes = mixed("float16")
    rule.run("dygraph", randoms(0, dtypes), dtypes, attrs={3: {"trainable": False}}).train(
        [1]
    ).optimizer.save(tmp_path)
    run, expected = (
        rule.run("dygraph", randoms(9, dtypes), dtypes).train([8]),
        rule.exact(randoms(0, dtypes)),
    )
    run.optimizer.load(tmp_path)
    expected.step([None if i == 3 else grad for i, grad in enumerate(randoms(1, dtypes))])
    expected.step(randoms(2, dtypes))
    assert_close(run.train([2]).masters(), expected.weights)


def test_half_done_accumulation_follows_a_changed_loss_scale(rule, tmp_path):
    first, second = (
        rule.run("dygraph", randoms(0), gradient_accumulation_steps=2, scale=s) for s in (8, 2)
    )
    first.step([8 * grad for grad in randoms(1)])
    first.optimizer.save(tmp_path)
    second.optimizer.load(tmp_path)
    second.step([2 * grad for grad in randoms(2)])
    assert_same(
        second.state(),
        rule.run("dygraph", randoms(0), gradient_accumulation_steps=2).train((1, 2)).state(),
    )


@with_adamw
def test_files_are_plain_safetensors_and_json(rule, tmp_path):
    dtypes = mixed("bfloat16")
    run = rule.run("dygraph", randoms(0, dtypes), dtypes).train([1])
    for _ in range(2):
        run.optimizer.save(tmp_path)
    files = sorted(path.name for path in tmp_path.rglob("*") if path.is_file())
    assert files == ["manifest.json", "rank-00000.safetensors", "save.lock"]
    assert json.loads((tmp_path / "manifest.json").read_text())["version"] == 1
    tensors = dict(safetensors.deserialize(shard_file(tmp_path).read_bytes()))
    assert (tensors["weight/3"]["dtype"], tensors["weight/3"]["shape"]) == ("BF16", [90, 101])
    assert bytes(tensors["weight/3"]["data"]) == run.params[3].numpy().tobytes()
    assert bytes(tensors["master/3"]["data"]) == run.masters()[3].astype("f").tobytes()


def test_format_1_still_loads():
    """Two ranks saved it, after two steps on gradients that both had."""
    dtypes, shapes = ["float32", "bfloat16", "float32"], [(7, 11), (50,), ()]
    expected = reference.Lamb(randoms(0, dtypes, shapes))
    for seed in (1, 2, 3):
        expected.step(randoms(seed, dtypes, shapes))
    run = Run("dygraph", randoms(9, dtypes, shapes), dtypes)
    run.optimizer.load(FORMAT_1)
    assert_close(run.train([3]).masters(), expected.weights)


def edit_manifest(folder, old, new):
    path = folder / "manifest.json"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def swap_in_another_checkpoints_file(folder):
    LAMB.run("dygraph", randoms(5)).optimizer.save(folder.with_name("other"))
    shutil.copy(shard_file(folder.with_name("other")), shard_file(folder))


DAMAGE = {
    "no folder": (shutil.rmtree, r"manifest\.json is missing"),
    "no shard": (lambda f: shard_file(f).unlink(), r"rank-00000\.safetensors is missing"),
    "short shard": (
        lambda f: os.truncate(shard_file(f), 5000),
        r"rank-00000\.safetensors is truncated",
    ),
    "bit in the data": (lambda f: flip(shard_file(f), -1), r"rank-00000\.safetensors is corrupt"),
    "bit in the header": (lambda f: flip(shard_file(f), 20), r"rank-00000\.safetensors is corrupt"),
    "foreign shard": (swap_in_another_checkpoints_file, r"rank-00000\.safetensors is corrupt"),
    "short manifest": (
        lambda f: os.truncate(f / "manifest.json", 99),
        r"manifest\.json is corrupt or truncated",
    ),
    "edited manifest": (
        lambda f: edit_manifest(f, '"step":1', '"step":2'),
        r"manifest\.json is corrupt",
    ),
    "newer": (lambda f: edit_manifest(f, '"version":1', '"version":2'), "version 2, newer than 1"),
    "foreign manifest": (
        lambda f: (f / "manifest.json").write_text("[]"),
        r"manifest\.json is not the manifest",
    ),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_checkpoint_is_refused_by_name(rule, damage, message, tmp_path):
    rule.run("dygraph", randoms(0)).train([1]).optimizer.save(tmp_path / "saved")
    damage(tmp_path / "saved")
    run = rule.run("dygraph", randoms(9)).train([2])
    before = run.state()
    kind = FileNotFoundError if message.endswith("is missing") else ValueError
    with pytest.raises(kind, match=message):
        run.optimizer.load(tmp_path / "saved")
    assert_same(run.state(), before)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (randoms(0)[:5], {}, "it has 6 parameters, but the optimizer has 5"),
        (
            randoms(0)[::-1],
            {},
            r"parameters\[0\] is float32\[200\], but was saved as float32\[13, 7\]",
        ),
        (randoms(0), {"dtypes": mixed("float16")}, r"parameters\[1\] is float16"),
        (randoms(0), {"groups": lambda p: [{"params": p[:2]}, {"params": p[2:]}]}, "is in group 1"),
        (
            randoms(0),
            {"gradient_accumulation_steps": 3},
            "cannot be carried to gradient_accumulation_steps = 3",
        ),
    ],
)
def test_checkpoint_that_does_not_fit_is_refused(rule, weights, options, message, tmp_path):
    rule.run("dygraph", randoms(0), gradient_accumulation_steps=2).train([1]).optimizer.save(
        tmp_path
    )
    run = rule.run("dygraph", weights, **{"gradient_accumulation_steps": 2, **options})
    before = run.state()
    with pytest.raises(ValueError, match=message):
        run.optimizer.load(tmp_path)
    assert_same(run.state(), before)


def test_model_that_does_not_fit_is_refused_and_what_is_left_out_warns(rule, tmp_path):
    model, other = Net(), Net()
    other.extra = paddle.nn.Linear(1, 1)
    optimizer = rule.ours()(model.parameters())
    optimizer.save(tmp_path, model)
    with pytest.raises(ValueError, match=r"it lacks 'extra\.bias' \(and 1 more\)"):
        rule.ours()(other.parameters()).load(tmp_path, other)
    with pytest.warns(UserWarning, match="'seen'.*pass model="):
        optimizer.load(tmp_path)
    optimizer.set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.1, 1))
    with pytest.warns(UserWarning, match="saved with a constant learning rate"):
        optimizer.load(tmp_path, model)
    optimizer.save(tmp_path)
    with pytest.raises(ValueError, match="saved without model="):
        optimizer.load(tmp_path, model)


def test_somebody_elses_manifest_is_not_overwritten(rule, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(FileExistsError, match="is not ours"):
        rule.run("dygraph", randoms(0)).optimizer.save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"name": "a web app"}']


def test_full_disk_keeps_the_previous_checkpoint(rule, tmp_path):
    run = rule.run("dygraph", randoms(0)).train([1])
    run.optimizer.save(tmp_path)
    saved, files = run.state(), set(tmp_path.rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"rank-00000\.safetensors") as failure:
            run.train([2]).optimizer.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert set(tmp_path.rglob("*")) == files
    run.optimizer.load(tmp_path)
    assert_same(run.state(), saved)


KILLED_SAVES = """
import os, shutil, signal, sys
from support.modes import RULES, randoms
CHANGE_NOTHING = {"fspath", "fstat", "getcwd", "getpid", "lstat", "scandir", "stat"}
root, run = sys.argv[1], RULES[sys.argv[2]].run("dygraph", randoms(0)).train([1])
run.optimizer.save(f"{root}/old")
run.train([2])
for point in range(1000):
    folder = shutil.copytree(f"{root}/old", f"{root}/killed-{point:03}")
    if (child := os.fork()) == 0:
        left = [point]
        def die_on_time(frame, event, function):
            if event[:2] != "c_" or function.__name__ in CHANGE_NOTHING:
                return
            if function.__module__ == "posix" or "write" in repr(function):
                left[0] -= 1
                if left[0] < 0:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(die_on_time)
        run.optimizer.save(folder)
        sys.setprofile(None)
        os._exit(0)
    if os.waitpid(child, 0)[1] == 0:
        break
"""


def test_kill_before_or_after_any_system_call_of_a_save(rule, tmp_path):
    subprocess.run(
        [sys.executable, "-c", KILLED_SAVES, tmp_path, rule.name.lower()],
        cwd=ROOT / "unittests",
        check=True,
        timeout=200,
    )
    states = {
        steps: rule.run("dygraph", randoms(0)).train(range(1, steps + 1)).state()
        for steps in (1, 2)
    }
    run, loaded = rule.run("dygraph", randoms(9)), []
    for folder in sorted(tmp_path.glob("killed-*")):
        run.optimizer.load(folder)
        loaded.append(run.state()[-1])
        assert_same(run.state(), states[loaded[-1]])
        run.optimizer.save(folder)
        assert (
            len(list(folder.glob("shards-*"))) == 1
        )  # the next save clears what the dead one left
    assert loaded == sorted(loaded)
    assert min(loaded.count(1), loaded.count(2)) > 10
