"""Bugs that the emulator must find. Each is an edit to a copy of kernels/gpu."""

from dataclasses import dataclass

from support import ROOT
from support.gpu_build import write_if_changed


@dataclass(frozen=True)
class Bug:
    file: str
    old: str
    new: str
    compiled: str  # the source that includes `file`
    build: str
    case: str  # that must then fail
    symptom: str


ALL_REDUCE = "test_collectives.py::test_all_reduce_by_our_kernels"
LAMB = "test_lamb.py::test_step_matches_float64"
FILL = "test_init.py"

BUGS = {
    "missing_barrier": Bug(
        "team.cuh",
        "  __syncthreads();\n",
        "",
        "optim/backend.cu",
        "plain",
        LAMB,
        "Not equal to tolerance",
    ),
    "missing_barrier_that_races": Bug(
        "optim/decisions.cuh",
        "  __syncthreads();  // every thread has read the shared powers\n",
        "",
        "optim/backend.cu",
        "thread",
        "test_lamb.py::test_options",
        "ThreadSanitizer: data race",
    ),
    "overrun": Bug(
        "packs.cuh",
        "i < size; ++i) body",
        "i <= size; ++i) body",
        "convert.cu",
        "address",
        FILL + "::test_pack_converts_tensors_of_any_type_size_and_alignment",
        "AddressSanitizer: use-after-poison",
    ),
    "misaligned_load": Bug(
        "packs.cuh",
        "| ...) % sizeof(uint4) == 0",
        "| ...) % 2 == 0",
        "convert.cu",
        "address",
        FILL,
        "misaligned address",
    ),
    "relaxed_flag": Bug(
        "comm/round.cuh",
        "store(ticket, cuda::memory_order_release)",
        "store(ticket, cuda::memory_order_relaxed)",
        "comm/all_reduce.cu",
        "thread",
        ALL_REDUCE,
        "ThreadSanitizer: data race",
    ),
    "device_scope": Bug(
        "comm/round.cuh",
        "cuda::thread_scope_system",
        "cuda::thread_scope_device",
        "comm/all_reduce.cu",
        "plain",
        ALL_REDUCE,
        "lacks system scope",
    ),
    "one_outbox": Bug(
        "comm/round.cuh",
        "TurnOf(ticket) * (peers",
        "TurnOf(ticket) * 0 * (peers",
        "comm/all_reduce.cu",
        "plain",
        ALL_REDUCE,
        "Arrays are not equal",
    ),
    "grid_not_resident": Bug(
        "comm/peers.cc",
        "offers[peer].multiprocessors)",
        "kMostBlocks)",
        "comm/peers.cc",
        "plain",
        ALL_REDUCE,
        "timed out waiting for rank",
    ),
}


def plant(folder):
    """Returns the CMake script that builds each bug's copy."""
    sources, script = ROOT / "kernels" / "gpu", ""
    for name, bug in BUGS.items():
        original = (sources / bug.file).read_text()
        assert original.count(bug.old) == 1, f"{name} no longer applies to {bug.file}"
        copies = {bug.compiled: (sources / bug.compiled).read_text()}
        copies[bug.file] = original.replace(bug.old, bug.new)
        for file, text in copies.items():
            write_if_changed(folder / name / "kernels" / "gpu" / file, text)
        compiled = folder / name / "kernels" / "gpu" / bug.compiled
        script += f'add_variant({name} {bug.build} "{folder / name}" "{compiled}")\n'
    write_if_changed(folder / "mutants.cmake", script)
    return folder / "mutants.cmake"
