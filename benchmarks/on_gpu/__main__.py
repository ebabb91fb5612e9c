from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from support.gpu.device import emulator

from . import all_reduce, formulas, lamb, loss, masks, norms
from .timing import usable_torch

FAMILIES = {
    "lamb": lamb.timings,
    "norms": norms.timings,
    "formulas": formulas.timings,
    "loss": loss.timings,
    "masks": masks.timings,
    "all_reduce": all_reduce.timings,
}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path, help="gets a line of JSON for each timing")
    parser.add_argument("--only", choices=FAMILIES, help="one family, without its peers")
    arguments = parser.parse_args()
    if emulator:
        print("On the emulator: these times say nothing about a GPU.")
    torch = None if arguments.only else usable_torch()
    with arguments.output.open("w") as output:
        for name in [arguments.only] if arguments.only else FAMILIES:
            for timing in FAMILIES[name](torch):
                print(json.dumps({"family": name, **asdict(timing)}), file=output, flush=True)
                if not arguments.only:
                    print(f"{timing.name}: {timing.seconds * 1e6:.1f} us", flush=True)


if __name__ == "__main__":
    main()
