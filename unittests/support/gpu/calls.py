"""Collectives on NumPy arrays. They only queue work: reading the result waits for it."""

import harness

from support.gpu.device import dtype_of


def call_of(kind, values, reduction="sum", split_axis=0, concat_axis=0):
    shape = values.shape
    return harness.Collective(kind, dtype_of(values), shape, reduction, split_axis, concat_axis)


def launch(rank, group, call, values, output_size, offset=0):
    output = rank.device.empty(output_size, dtype_of(values), offset)
    group.run(call, rank.device.put(values, offset).address, output.address)
    return output


def all_reduce(rank, group, values, reduction="sum"):
    array = rank.device.put(values)
    group.run(call_of("all_reduce", values, reduction), array.address, array.address)
    return array
