import pytest
from planted_bugs import plant
from support import build_folder, gpu_build


@pytest.fixture(scope="session")
def work():
    """The harness's build folder, configured. Each test builds the targets that it needs."""
    folder = build_folder("cuda")
    options = {"WITH_NVCC": True, "REFUSE_SPILLS": True, "PADDLE_EXT_GPUS": "75;90"}
    gpu_build.configure(folder, MUTANTS=plant(folder / "mutants"), **options)
    return folder
