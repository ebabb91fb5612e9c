"""What a release offered still works, and what it stored still gives the same numbers.

freeze_release.py wrote the data. If a test here fails, mend the code: the data never changes.
"""

import functools
import json
import re
import shutil
import zipfile

import numpy as np
import paddle
import pytest
from paddle import static
from support import public_api, reference, released
from support.installing import finish, python
from support.modes import Session, assert_close, cpu_only, needs_paddle3, randoms
from support.released import MIXED, MIXED_SHAPES, STEPS, WEIGHTS, Training, batch

pytestmark = [needs_paddle3("Paddle 3 wrote the files"), cpu_only("they were saved on the CPU")]
PARAMETERS = ["linear_0.w_0", "model_0.w_0", "model_0.w_1", "model_0.w_2"]


@pytest.fixture(params=released.RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(params=["pir", "old_ir"])
def ir(request):
    return request.param


def forward(weights, x):
    matrix, scale, bias, gain = weights
    x = x @ matrix
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-2) * scale + bias
    return x / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-1) * gain


@functools.cache
def weights_after(steps):
    """In float64, with gradients by central differences."""
    lamb = reference.Lamb(WEIGHTS, lr=0.001)
    for seed in range(steps):
        grads = [np.zeros_like(weight) for weight in lamb.weights]
        for weight, grad in zip(lamb.weights, grads, strict=True):
            for index, value in np.ndenumerate(weight.copy()):
                for step in (1e-6, -1e-6):
                    weight[index] = value + step
                    grad[index] += np.square(forward(lamb.weights, batch(seed))).mean() / step / 2
                weight[index] = value
        lamb.step(grads)
    return lamb.weights


def test_public_api_is_kept(release):
    promised = json.loads((release / "api.json").read_text())
    assert public_api.broken(promised, public_api.describe()) == []


def test_spec_asks_for_the_same_kernels_and_gives_the_same_ops(release):
    promised = json.loads((release / "spec.json").read_text())
    assert public_api.broken(promised, public_api.describe_spec(release / "spec.yaml")) == []


@pytest.mark.parametrize(
    ("changed", "is_kept"),
    [
        (lambda x, y=1, *, z=2: 0, True),
        (lambda x=0, y=1, new=3, *, z=2, more=4, **others: 0, True),
        (lambda x, y=1, z=2: 0, True),
        (lambda x, y=1: 0, False),
        (lambda x, y=5, *, z=2: 0, False),
        (lambda x, y, *, z=2: 0, False),
        (lambda x, new=3, y=1, *, z=2: 0, False),
        (lambda x, *, y=1, z=2: 0, False),
        (lambda x, /, y=1, *, z=2: 0, False),
        (lambda renamed, y=1, *, z=2: 0, False),
        (lambda x, y=1, *, z=2, required: 0, False),
    ],
)
def test_only_a_change_that_breaks_a_call_is_reported(changed, is_kept):
    promised = {"f": {"signature": public_api.signature(lambda x, y=1, *, z=2: 0)}}
    now = {"f": {"signature": public_api.signature(changed)}, "added": {}}
    assert (public_api.broken(promised, now) == []) == is_kept
    assert public_api.broken(now, promised)[-1] == "added is gone"


def test_jit_saved_model(release):
    model = paddle.jit.load(str(release / "jit" / "model"))
    assert_close([model(paddle.to_tensor(batch(0))).numpy()], [forward(WEIGHTS, batch(0))], 1e-5)


def test_program_for_inference(release, ir):
    session, mask = Session(ir), (np.arange(15).reshape(3, 5) % 4 > 0).astype("uint8")
    with session.running():
        path = str(release / ir / "inference")
        program, _, fetches = static.load_inference_model(path, session.executor)
        results = session.executor.run(program, {"x": batch(0), "mask": mask}, fetches)
    assert_close(results, [forward(WEIGHTS, batch(0)) * mask * 2, mask], 1e-5)


def test_program_for_training(release, ir):
    session = Session(ir)
    with session.running():
        session.executor.run(paddle.load(str(release / ir / "startup.program")))
        program = paddle.load(str(release / ir / "main.program"))
        for seed in range(3):
            session.executor.run(program, {"x": batch(seed)})
    weights = [np.array(session.scope.find_var(name).get_tensor()) for name in PARAMETERS]
    assert_close(weights, weights_after(3))


def test_training_resumes_from_static_save(release, ir):
    training = Training(ir)
    training.start()
    with training.running():
        static.load(training.main, str(release / ir / "trained"), training.executor)
    assert_close(training.train([STEPS]).weights(), weights_after(STEPS + 1))


def test_partitioned_checkpoint_resumes_without_a_mesh(release):
    training = Training("dygraph")
    training.optimizer.load(release / "partitioned_checkpoint", training.model)
    assert_close(training.train([STEPS]).weights(), weights_after(STEPS + 1))


def test_partitioned_checkpoint_resumes_on_another_mesh(release):
    session = Session("pir")
    with session.build():
        model, optimizer, plan = released.partitioned(ranks=1)
    assert plan.collectives == []
    with session.running():
        plan.initialize(session.executor)
        optimizer.load(release / "partitioned_checkpoint", model)
        plan.run(session.executor, {"x": batch(STEPS)})
        weights = plan.state_dict()
    assert_close([weights[name] for name in PARAMETERS], weights_after(STEPS + 1))


def test_state_dict_resumes_in_the_middle_of_an_accumulation(release):
    expected = reference.Lamb(randoms(0, MIXED, MIXED_SHAPES), lr=0.04)
    grads = [randoms(seed, MIXED, MIXED_SHAPES) for seed in (1, 2, 3, 4)]
    expected.step(map(np.add, *grads[:2]))
    run, _ = released.accumulating()
    for param, weight in zip(run.params, expected.weights, strict=True):
        run.write(param, weight)
    run.optimizer.set_state_dict(paddle.load(str(release / "state_dict.pdopt")))
    expected.lr = 0.02
    expected.step(map(np.add, *grads[2:]))
    assert_close(run.train([4]).masters(), expected.weights)


def test_files_name_no_folder_of_the_machine_that_wrote_them(release):
    contents = [file.read_bytes() for file in release.rglob("*") if file.is_file()]
    with zipfile.ZipFile(release / "package.zip") as package:
        contents += map(package.read, package.namelist())
    assert not re.search(rb'File "|site-packages|/(home|root|tmp|work)/', b"".join(contents))


@pytest.mark.slow
def test_package_builds_and_passes_its_own_tests(release, tmp_path):
    shutil.unpack_archive(release / "package.zip", tmp_path)
    project = tmp_path / "kept_ops"
    script = "import pytest; raise SystemExit(pytest.main(['-q']))"
    assert "3 passed" in finish(python(script, project, [project / "src"]))
