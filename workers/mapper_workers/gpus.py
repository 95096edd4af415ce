"""Share out the NVIDIA GPUs that the caller may see. CUDA itself is never started here."""

import itertools
import os
import re
import subprocess

VARIABLE = "CUDA_VISIBLE_DEVICES"
QUERY_SECONDS = 30
_ROUNDING = 1e-6


def visible_devices() -> list[str]:
    if (listed := os.environ.get(VARIABLE)) is not None:
        # As CUDA reads it: the list ends at the first entry that is not a device, such as -1.
        entries = (entry.strip() for entry in listed.split(","))
        return list(itertools.takewhile(re.compile(r"\d+|(GPU|MIG)-\S+").fullmatch, entries))
    try:
        report = subprocess.run(
            ["nvidia-smi", "-L"], capture_output=True, text=True, timeout=QUERY_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    # A card that is cut into MIG instances is used through those.
    cards = re.split(r"^(?=GPU \d+:)", report, flags=re.MULTILINE)[1:]
    return [
        name
        for index, card in enumerate(cards)
        for name in re.findall(r"UUID: (MIG-[^)]+)", card) or [str(index)]
    ]


def environments(devices: list[str], per_worker: float) -> list[dict[str, str]]:
    """One for each worker that fits, by rank. Workers that share are spread over the devices first."""
    if per_worker < 1:
        return [{VARIABLE: device} for device in devices * int(1 / per_worker + _ROUNDING)]
    count = int(per_worker)
    return [
        {VARIABLE: ",".join(devices[first : first + count])}
        for first in range(0, len(devices) - count + 1, count)
    ]
