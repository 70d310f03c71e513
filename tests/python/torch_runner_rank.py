"""One rank of test_llm_torch.py: `torch_runner_rank.py DEVICE RANK PLAN RESULTS`."""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path
from typing import Literal

import mdtrt
from mdtrt.llm._folder import read_manifest
from mdtrt.llm._torch_runner import TorchStep


def main(device: Literal["cpu", "cuda"], rank: int, plan: Path, results: Path) -> None:
    report = {}
    with mdtrt.World(memory="gpu" if device == "cuda" else "host") as world:
        for folder, pieces in json.loads(plan.read_text()).items():
            manifest = read_manifest(Path(folder))
            step = TorchStep(Path(folder), rank, manifest, device)
            logits = [step(piece)[0].tolist() for piece in pieces]
            how = {"transport": world.transport, **dataclasses.asdict(step.counts)}
            report[Path(folder).name] = {"logits": logits, "how": how}
    (results / f"{rank}.json").write_text(json.dumps(report))

    # Once all are done, rank 0 dies, and the others take one more decoding step.
    while len(list(results.glob("*.json"))) < manifest.ranks:
        time.sleep(0.01)
    if rank == 0:
        os._exit(0)  # Any other status would make the launcher stop the others.
    try:
        step([1])
    except mdtrt.Error as error:
        (results / f"{rank}.error").write_text(f"{error.kind}: {error}")


if __name__ == "__main__":
    device, rank, plan, results = sys.argv[1:]
    main("cuda" if device == "cuda" else "cpu", int(rank), Path(plan), Path(results))
