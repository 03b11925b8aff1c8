"""The GPUs that CUDA shows on this machine, found without importing torch."""

import os
import re
import shutil
import subprocess


def _parse_gpu_listing(listing: str) -> dict[str, list[str]]:
    """Return the UUIDs of each GPU's MIG instances, by its UUID, from `nvidia-smi -L`."""
    gpus: dict[str, list[str]] = {}
    for uuid in re.findall(r"(?:UUID: |^)((?:GPU|MIG)-[\w/-]+)", listing, re.MULTILINE):
        if uuid.startswith("GPU-"):
            gpus[uuid] = []
        elif gpus:
            gpus[next(reversed(gpus))].append(uuid)
    return gpus


def _resolve_item(item: str, gpus: dict[str, list[str]]) -> list[str]:
    """Return the devices that one `item` of CUDA_VISIBLE_DEVICES names; none if it is invalid."""
    if index := re.match(r"\s*\+?(\d+)", item):  # CUDA reads the leading digits, as strtoul does.
        if int(index[1]) >= len(gpus):
            return []
        # CUDA may order GPUs differently from nvidia-smi, so an index stays an index.
        return list(gpus.values())[int(index[1])] or [str(int(index[1]))]
    if (legacy := re.fullmatch(r"MIG-(GPU-[\w-]+)/\d+/\d+", item)) and gpus.get(legacy[1]):
        return [item]
    uuids = [*gpus, *(uuid for instances in gpus.values() for uuid in instances)]
    matches = [uuid for uuid in uuids if uuid.startswith(item) and len(item) > len("GPU-")]
    return (gpus.get(matches[0]) or matches) if len(matches) == 1 else []


def select_visible_gpus(listing: str, visible_devices: str | None) -> list[str]:
    """Return one CUDA_VISIBLE_DEVICES item for each device that `visible_devices` shows.

    `listing` is the output of `nvidia-smi -L`. A GPU in MIG mode counts as its instances. As in
    CUDA, the list ends at its first invalid item or item of another form, and a repeat empties it.
    """
    gpus, devices = _parse_gpu_listing(listing), list[str]()
    items = list(gpus) if visible_devices is None else visible_devices.split(",")
    prefix = items[0][:4] if items and items[0].startswith(("GPU-", "MIG-")) else None
    for item in items:
        is_same_form = item.startswith(prefix) if prefix else not item.startswith(("GPU", "MIG"))
        if not is_same_form or not (named := _resolve_item(item, gpus)):
            break
        devices += named
    return devices if len(set(devices)) == len(devices) else []


def list_visible_gpus() -> list[str]:
    """Return the identifiers of the devices that this process may use."""
    if not shutil.which("nvidia-smi"):
        return []
    process = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True)
    listing = "" if process.returncode else process.stdout
    return select_visible_gpus(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))
